"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import BertLoaderHuggerFace, BertLoaderLiBai

__all__ = ["BertLoaderHuggerFace", "BertLoaderLiBai"]
