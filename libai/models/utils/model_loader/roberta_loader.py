"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import RobertaLoaderHuggerFace, RobertaLoaderLiBai

__all__ = ["RobertaLoaderHuggerFace", "RobertaLoaderLiBai"]
