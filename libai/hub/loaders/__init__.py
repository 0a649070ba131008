"""The original LiBai's loader classes, which projects subclass to load weights into models of their own."""

from typing import Any

from libai.hub.loaders.base import ModelLoader
from libai.hub.loaders.checkpoints import ModelLoaderLiBai
from libai.hub.loaders.published import ModelLoaderHuggerFace

__all__ = [
    "BertLoaderHuggerFace",
    "BertLoaderLiBai",
    "GPT2LoaderHuggerFace",
    "GPT2LoaderLiBai",
    "ModelLoader",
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


class BertLoaderHuggerFace(ModelLoaderHuggerFace):
    model_type, base_model_prefix_1, base_model_prefix_2 = "bert", "bert", "bert"


class BertLoaderLiBai(ModelLoaderLiBai):
    base_model_prefix_2 = "bert"


class RobertaLoaderHuggerFace(ModelLoaderHuggerFace):
    model_type, base_model_prefix_1, base_model_prefix_2 = "roberta", "roberta", "roberta"


class RobertaLoaderLiBai(ModelLoaderLiBai):
    base_model_prefix_2 = "roberta"


class GPT2LoaderHuggerFace(ModelLoaderHuggerFace):
    model_type, base_model_prefix_1, base_model_prefix_2 = "gpt2", "transformer", "GPT_model"


class GPT2LoaderLiBai(ModelLoaderLiBai):
    base_model_prefix_2 = "GPT_model"


class ViTLoaderHuggerFace(ModelLoaderHuggerFace):
    model_type, base_model_prefix_1, base_model_prefix_2 = "vit", "vit", ""


class ViTLoaderLiBai(ModelLoaderLiBai):
    base_model_prefix_2 = ""


class SwinLoaderHuggerFace(ModelLoaderHuggerFace):
    model_type, base_model_prefix_1, base_model_prefix_2 = "swin", "swin", ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # the signature that the first release promised
        super().__init__(*args, **kwargs)


class SwinLoaderLiBai(ModelLoaderLiBai):
    base_model_prefix_2 = ""


class SwinV2LoaderHuggerFace(ModelLoaderHuggerFace):
    model_type, base_model_prefix_1, base_model_prefix_2 = "swinv2", "swinv2", ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # the signature that the first release promised
        super().__init__(*args, **kwargs)


class SwinV2LoaderLiBai(ModelLoaderLiBai):
    base_model_prefix_2 = ""
