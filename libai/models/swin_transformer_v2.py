"""The import path of SwinTransformerV2, which is not available yet."""

from libai.models.unavailable import SwinTransformerV2

__all__ = ["SwinTransformerV2"]
