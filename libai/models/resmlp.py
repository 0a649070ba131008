"""The import path of ResMLP, which is not available yet."""

from libai.models.unavailable import ResMLP

__all__ = ["ResMLP"]
