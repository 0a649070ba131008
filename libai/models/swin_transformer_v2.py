"""Swin transformer V2 (Liu et al., 2022): cosine attention, a computed position bias, and norms after branches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from libai import kernels
from libai.config import configurable
from libai.errors import ConfigError
from libai.layers import LayerNorm, Linear
from libai.layers.parameters import create_parameter
from libai.models.utils.image_classifier import INIT, Size, checked_arguments
from libai.models.utils.swin_parts import Settings, SwinFrame, WindowAttention, WindowBlock
from libai.models.utils.windows import Windows, constant
from libai.parallel import sharding
from libai.runtime import flow, nn


def _unit_length(x: flow.Tensor) -> flow.Tensor:
    return x * flow.rsqrt(flow.clamp((x * x).sum(-1, keepdim=True), min=1e-24))


class CosineAttention(WindowAttention):
    """A score is the cosine of query and key times a learned scale, plus a small network's bias for their offset."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        windows: Windows,
        pretrained_size: int,
        settings: Settings,
        layer_idx: int,
    ) -> None:
        super().__init__(dim, num_heads, windows, settings, qkv_bias=False, layer_idx=layer_idx)
        self.scale = 1.0  # `prepare` scales the queries, since each head has its own factor
        self.logit_scale = create_parameter((1, num_heads, 1, 1), math.log(10), layer_idx)
        self.q_bias, self.v_bias = (
            create_parameter((dim,), 0.0, layer_idx) if settings.qkv_bias else None for _ in "qv"
        )
        self.cpb_mlp = nn.Sequential(
            Linear(2, 512, init_method=INIT, layer_idx=layer_idx),
            nn.ReLU(),
            Linear(512, num_heads, bias=False, init_method=INIT, layer_idx=layer_idx),
        )
        # The offsets of the window that the model was pretrained with span -8 to 8, on a logarithmic scale.
        offsets = windows.offsets() * 8 / max((pretrained_size or windows.size) - 1, 1)
        table = np.sign(offsets) * np.log2(np.abs(offsets) + 1) / 3
        self.register_buffer("relative_coords_table", constant(table[None].astype(np.float32), layer_idx))

    def prepare(self, query: flow.Tensor, key: flow.Tensor, value: flow.Tensor) -> Sequence[flow.Tensor]:
        batch, tokens, dim = query.shape
        by_head = batch, tokens, self.num_heads, dim // self.num_heads
        scale = flow.clamp(sharding.gather_weight(self.logit_scale), max=math.log(100)).exp()
        query = _unit_length(kernels.bias_add(query, self.q_bias).reshape(*by_head)) * scale.reshape(-1, 1)
        key = _unit_length(key.reshape(*by_head))
        return query.flatten(2), key.flatten(2), kernels.bias_add(value, self.v_bias)

    def offset_biases(self) -> flow.Tensor:
        """[offsets, heads]."""
        return 16 * flow.sigmoid(self.cpb_mlp(self.relative_coords_table.reshape(-1, 2)))


class SwinV2Block(WindowBlock):
    """Each branch ends with its norm. The norms start at zero, so a new block passes its input on unchanged."""

    def __init__(
        self, stage: int, dim: int, windows: Windows, drop_path: float, settings: Settings, layer_idx: int
    ) -> None:
        heads, pretrained_size = settings.num_heads[stage], settings.pretrained_window_sizes[stage]
        attn = CosineAttention(dim, heads, windows, pretrained_size, settings, layer_idx)
        super().__init__(attn, dim, drop_path, settings)
        for parameter in *self.norm1.parameters(), *self.norm2.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        x = sharding.to_stage(x, self.layer_idx)
        # Scores reach from -100 to 100 here, so -100 would not always hide a key. transformers doubles it too.
        mask = None if self.attn_mask is None else 2 * self.attn_mask
        x = x + self.drop_path(self.norm1(self.attn(x, mask)))
        return x + self.drop_path(self.norm2(self.mlp(x)))


class SwinTransformerV2(SwinFrame):
    """Classifies images [batch, in_chans, height, width] of exactly `img_size`.

    Args:
        pretrained_window_sizes: for each stage, the window that the weights were trained with, when fine-tuning
            with another. 0 means the stage's own window.

    The other arguments are those of `SwinTransformer`.
    """

    @configurable
    def __init__(
        self,
        img_size: Size = 224,
        patch_size: Size = 4,
        in_chans: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 96,
        depths: Sequence[int] = (2, 2, 6, 2),
        num_heads: Sequence[int] = (3, 6, 12, 24),
        window_size: int = 7,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.1,
        norm_layer: Callable[..., nn.Module] = LayerNorm,
        ape: bool = False,
        patch_norm: bool = True,
        pretrained_window_sizes: Sequence[int] = (0, 0, 0, 0),
        loss_func: Callable[..., flow.Tensor] | None = None,
        *unexpected: Any,
        layernorm_eps: float = 1e-5,
        activation: str = "gelu",
        **unknown: Any,
    ) -> None:
        if len(pretrained_window_sizes) < len(depths):
            raise ConfigError(
                f"pretrained_window_sizes={list(pretrained_window_sizes)} needs an entry for each of the "
                f"{len(depths)} stages. Use 0 for a stage's own window."
            )
        super().__init__(checked_arguments(locals()), SwinV2Block, norm_first=False)
