"""The import path of BasePipeline, which is not available yet."""

from libai.inference.unavailable import BasePipeline

__all__ = ["BasePipeline"]
