"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import ModelLoader, ModelLoaderHuggerFace, ModelLoaderLiBai

__all__ = ["ModelLoader", "ModelLoaderHuggerFace", "ModelLoaderLiBai"]
