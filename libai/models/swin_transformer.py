"""The Swin transformer (Liu et al., 2021): attention within shifted windows, on maps that shrink by stages."""

from collections.abc import Callable, Sequence
from typing import Any

from libai.config import configurable
from libai.layers import LayerNorm
from libai.layers.parameters import create_parameter
from libai.models.utils.image_classifier import INIT, Size, checked_arguments
from libai.models.utils.swin_parts import Settings, SwinFrame, WindowAttention, WindowBlock
from libai.models.utils.windows import Windows
from libai.parallel import sharding
from libai.runtime import flow, nn


class TableAttention(WindowAttention):
    """Scaled dot products, plus a learned bias for each head and each offset between two tokens."""

    def __init__(
        self, dim: int, num_heads: int, windows: Windows, settings: Settings, layer_idx: int
    ) -> None:
        super().__init__(dim, num_heads, windows, settings, settings.qkv_bias, layer_idx)
        self.scale = settings.qk_scale or self.scale
        shape = (2 * windows.size - 1) ** 2, num_heads
        self.relative_position_bias_table = create_parameter(shape, INIT, layer_idx)

    def offset_biases(self) -> flow.Tensor:
        """[offsets, heads]."""
        return sharding.gather_weight(self.relative_position_bias_table)


class SwinBlock(WindowBlock):
    """Each branch starts with its norm."""

    def __init__(
        self, stage: int, dim: int, windows: Windows, drop_path: float, settings: Settings, layer_idx: int
    ) -> None:
        attn = TableAttention(dim, settings.num_heads[stage], windows, settings, layer_idx)
        super().__init__(attn, dim, drop_path, settings)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        x = sharding.to_stage(x, self.layer_idx)
        x = x + self.drop_path(self.attn(self.norm1(x), self.attn_mask))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class SwinTransformer(SwinFrame):
    """Classifies images [batch, in_chans, height, width] of exactly `img_size`.

    Args:
        embed_dim: the first stage's width. Each later stage doubles the width and halves both sides of the map.
        depths, num_heads: the blocks and heads of each stage. A pipeline's layers are the blocks of all stages.
        window_size: the side of a window, in tokens. A smaller map is one window, and a map that the window
            does not divide is padded with zeros.
        qk_scale: the factor on the scores, in place of 1 / sqrt(head size).
        drop_rate, attn_drop_rate: dropout on the embeddings and each branch's output, and on attention weights.
        drop_path_rate: the last block's stochastic depth. The rate rises linearly from 0 in the first block.
        norm_layer: makes a norm when called as `norm_layer(width, layer_idx=i)`.
        ape: add a learned embedding of each patch's absolute position.
        patch_norm: normalise the patch embeddings.
        loss_func: `loss_func(scores, labels)` replaces the cross-entropy.
        layernorm_eps: of the blocks' norms and the last one.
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
        qk_scale: float | None = None,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.1,
        norm_layer: Callable[..., nn.Module] = LayerNorm,
        ape: bool = False,
        patch_norm: bool = True,
        loss_func: Callable[..., flow.Tensor] | None = None,
        *unexpected: Any,
        layernorm_eps: float = 1e-5,
        activation: str = "gelu",
        **unknown: Any,
    ) -> None:
        super().__init__(checked_arguments(locals()), SwinBlock, norm_first=True)
