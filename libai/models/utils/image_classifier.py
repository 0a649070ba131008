"""What the image classifiers share: their patches, their lists of blocks, and what `forward` returns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig

from libai.config import instantiate
from libai.errors import ConfigError
from libai.layers import LayerNorm, Linear, PatchEmbedding
from libai.layers.class_loss import class_loss
from libai.layers.initializers import initialize
from libai.models.utils.keywords import arguments_in, keywords_from
from libai.models.utils.weight_init import init_method_normal
from libai.parallel import sharding
from libai.runtime import flow, nn

# The papers' code truncates this normal distribution at -2 and 2, which are 100 standard deviations away.
INIT = init_method_normal(0.02)

Size = int | Sequence[int]  # one side of a square, or (height, width)


def checked_arguments(names: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()` on entry. Any in `*unexpected` or `**unknown` are refused."""
    arguments = arguments_in(names)
    if surplus := [*map(repr, arguments.pop("unexpected")), *arguments.pop("unknown")]:
        raise ConfigError(
            f"{type(names['self']).__name__} does not take {', '.join(surplus)}. It takes {', '.join(arguments)}."
        )
    return arguments


def whole_patches(
    img_size: Size, patch_size: Size, in_chans: int, embed_dim: int, norm_layer: Any = None
) -> PatchEmbedding:
    """A patch embedding whose patches cover the whole image."""
    patches = PatchEmbedding(img_size, patch_size, in_chans, embed_dim, norm_layer)
    if any(size % patch for size, patch in zip(patches.img_size, patches.patch_size, strict=True)):
        raise ConfigError(
            f"patch_size={patch_size} does not divide img_size={img_size}, so each image's edge would be lost."
        )
    return patches


class BlockList(nn.ModuleList):
    """A `ModuleList` that can also be called, which runs its blocks in turn as a `Sequential` does."""

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        for block in self:
            x = block(x)
        return x


def init_weights(module: nn.Module) -> None:
    """The usual start of a linear layer or a norm, the same on any layout. Other modules are left as they are."""
    if isinstance(module, Linear | nn.Linear):
        fill_weight = functools.partial(nn.init.trunc_normal_, std=0.02)
    elif isinstance(module, LayerNorm | nn.LayerNorm):
        fill_weight = functools.partial(nn.init.constant_, val=1.0)
    else:
        return
    for parameter, fill in (module.weight, fill_weight), (module.bias, nn.init.zeros_):
        if parameter is not None:
            initialize(parameter, fill)


class ImageClassifier(nn.Module):
    """A subclass sets `loss_func`, and defines `forward_features(images)` and `forward_head(features)`."""

    loss_func: Callable[..., flow.Tensor] | None

    @classmethod
    def from_config(cls, cfg: DictConfig) -> dict[str, Any]:
        model_class = next(each for each in cls.__mro__ if each.__module__.startswith("libai.models."))
        keywords = keywords_from(cfg, model_class)
        return {**keywords, "loss_func": instantiate(keywords.get("loss_func"))}

    def _init_weights(self, module: nn.Module) -> None:
        """For `model.apply`."""
        init_weights(module)

    def forward(self, images: flow.Tensor, labels: flow.Tensor | None = None) -> dict[str, flow.Tensor]:
        """`images` is [batch, channels, height, width], and `labels` are class numbers or probabilities.

        Returns the scalar `losses` when training with labels, and otherwise `prediction_scores` [batch, classes].
        """
        scores = self.forward_head(self.forward_features(images))
        if labels is None or not self.training:
            return {"prediction_scores": scores}
        if self.loss_func is None or self.loss_func is class_loss:
            return {"losses": class_loss(scores, labels)}
        return {"losses": self.loss_func(scores, sharding.to_stage(labels, -1))}
