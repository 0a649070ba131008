"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import ViTLoaderHuggerFace, ViTLoaderLiBai

__all__ = ["ViTLoaderHuggerFace", "ViTLoaderLiBai"]
