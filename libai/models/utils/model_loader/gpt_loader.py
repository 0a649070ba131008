"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import GPT2LoaderHuggerFace, GPT2LoaderLiBai

__all__ = ["GPT2LoaderHuggerFace", "GPT2LoaderLiBai"]
