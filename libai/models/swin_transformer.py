"""The import path of SwinTransformer, which is not available yet."""

from libai.models.unavailable import SwinTransformer

__all__ = ["SwinTransformer"]
