"""The original's loader classes, as faces on `load_pretrained`."""

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

from libai.config.instantiate import resolve_target
from libai.config.nodes import is_call
from libai.errors import ConfigError
from libai.hub.files import ModelFiles
from libai.hub.pretrained import build
from libai.hub.recipe import read_recipe
from libai.runtime import nn

_HOOKS = "_convert_state_dict", "_load_config_from_json"


class ModelLoaderHuggerFace:
    """`load()` gives a `model` (a class, or a lazy call of one) with the weights of a folder or hub name.

    Keywords win over the stored config, and that over `libai_cfg`, which is updated to what was built.
    """

    def __init__(
        self,
        model: Any,
        libai_cfg: MutableMapping | None,
        pretrained_model_path: str | os.PathLike,
        **kwargs: Any,
    ) -> None:
        if own := [name for name in _HOOKS if hasattr(self, name)]:
            raise ConfigError(
                f"{type(self).__name__} defines {own[0]}, but loaders with their own conversion are not "
                "available yet. libai.hub.load_pretrained converts BERT, RoBERTa, GPT-2, Llama, T5 and ViT."
            )
        self.model, self.libai_cfg = model, libai_cfg
        self.pretrained_model_path, self.kwargs = pretrained_model_path, kwargs

    def load(self) -> nn.Module:
        model_class: Any = resolve_target(self.model["_target_"]) if is_call(self.model) else self.model
        own: Mapping = self.libai_cfg or {}
        overrides = dict(self.kwargs)
        files = ModelFiles(self.pretrained_model_path, overrides.pop("revision", None))
        recipe = read_recipe(files, model_class, overrides, own)
        if self.libai_cfg is not None:
            if changed := [f"{k}={new!r}" for k, new in recipe.settings.items() if own.get(k, new) != new]:
                recipe.warnings.append(f"To fit {files.name}, libai_cfg now has {', '.join(changed)}.")
            self.libai_cfg.update(recipe.settings)
        return build(recipe)


class BertLoaderHuggerFace(ModelLoaderHuggerFace):
    pass


class RobertaLoaderHuggerFace(ModelLoaderHuggerFace):
    pass


class GPT2LoaderHuggerFace(ModelLoaderHuggerFace):
    pass


class ViTLoaderHuggerFace(ModelLoaderHuggerFace):
    pass


class ModelLoaderLiBai:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError(
            f"{type(self).__name__} is not available yet, nor is any *LoaderLiBai class. To load a LiBai "
            "checkpoint, set train.load_weight, or call libai.checkpoint.Checkpointer(model).load(path)."
        )


class BertLoaderLiBai(ModelLoaderLiBai):
    pass


class RobertaLoaderLiBai(ModelLoaderLiBai):
    pass


class GPT2LoaderLiBai(ModelLoaderLiBai):
    pass


class ViTLoaderLiBai(ModelLoaderLiBai):
    pass


class SwinLoaderLiBai(ModelLoaderLiBai):
    pass


class SwinV2LoaderLiBai(ModelLoaderLiBai):
    pass


class SwinLoaderHuggerFace:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError(
            f"{type(self).__name__} is not available yet, as Swin is not. For images, load a ViT with "
            "libai.hub.load_pretrained."
        )


class SwinV2LoaderHuggerFace(SwinLoaderHuggerFace):
    pass
