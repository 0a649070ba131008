"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import SwinV2LoaderHuggerFace, SwinV2LoaderLiBai

__all__ = ["SwinV2LoaderHuggerFace", "SwinV2LoaderLiBai"]
