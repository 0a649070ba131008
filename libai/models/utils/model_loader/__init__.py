"""The original's import path for `libai.hub.loaders`."""

from libai.hub.loaders import (
    BertLoaderHuggerFace,
    BertLoaderLiBai,
    GPT2LoaderHuggerFace,
    GPT2LoaderLiBai,
    ModelLoaderHuggerFace,
    ModelLoaderLiBai,
    RobertaLoaderHuggerFace,
    RobertaLoaderLiBai,
    SwinLoaderHuggerFace,
    SwinLoaderLiBai,
    SwinV2LoaderHuggerFace,
    SwinV2LoaderLiBai,
    ViTLoaderHuggerFace,
    ViTLoaderLiBai,
)

__all__ = [
    "BertLoaderHuggerFace",
    "BertLoaderLiBai",
    "GPT2LoaderHuggerFace",
    "GPT2LoaderLiBai",
    "ModelLoaderHuggerFace",
    "ModelLoaderLiBai",
    "RobertaLoaderHuggerFace",
    "RobertaLoaderLiBai",
    "SwinLoaderHuggerFace",
    "SwinLoaderLiBai",
    "SwinV2LoaderHuggerFace",
    "SwinV2LoaderLiBai",
    "ViTLoaderHuggerFace",
    "ViTLoaderLiBai",
]
