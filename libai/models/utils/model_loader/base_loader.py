"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import ModelLoaderHuggerFace, ModelLoaderLiBai

__all__ = ["ModelLoaderHuggerFace", "ModelLoaderLiBai"]
