"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import SwinLoaderHuggerFace, SwinLoaderLiBai

__all__ = ["SwinLoaderHuggerFace", "SwinLoaderLiBai"]
