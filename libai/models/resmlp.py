"""ResMLP (Touvron et al., 2021): linear layers mix the patches, and MLPs mix the features."""

from collections.abc import Callable
from typing import Any

from libai.config import configurable
from libai.layers import MLP, DropPath, Linear
from libai.layers.class_loss import class_loss
from libai.layers.parameters import create_parameter
from libai.models.utils.heads import class_head
from libai.models.utils.image_classifier import (
    INIT,
    BlockList,
    ImageClassifier,
    Size,
    checked_arguments,
    whole_patches,
)
from libai.parallel import sharding
from libai.runtime import flow, nn


class Affine(nn.Module):
    """`alpha * x + beta` on the last axis. It stands where a transformer has a layer norm."""

    def __init__(self, dim: int, *, layer_idx: int = 0) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.alpha = create_parameter((dim,), 1.0, layer_idx)
        self.beta = create_parameter((dim,), 0.0, layer_idx)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return sharding.to_stage(x, self.layer_idx) * self.alpha + self.beta


class ResMLPBlock(nn.Module):
    """Two residual branches on [batch, num_patches, dim], each scaled by a learned vector."""

    def __init__(
        self, dim: int, num_patches: int, drop: float, drop_path: float, init_scale: float, layer_idx: int
    ) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.norm1 = Affine(dim, layer_idx=layer_idx)
        self.attn = Linear(num_patches, num_patches, init_method=INIT, layer_idx=layer_idx)
        self.drop_path = DropPath(drop_path)
        self.norm2 = Affine(dim, layer_idx=layer_idx)
        self.mlp = MLP(dim, 4 * dim, drop, INIT, layer_idx=layer_idx)
        self.gamma_1 = create_parameter((dim,), float(init_scale), layer_idx)
        self.gamma_2 = create_parameter((dim,), float(init_scale), layer_idx)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        x = sharding.to_stage(x, self.layer_idx)
        mixed = self.attn(sharding.replicate(self.norm1(x)).transpose(1, 2)).transpose(1, 2)
        x = x + self.drop_path(mixed * self.gamma_1)
        return x + self.drop_path(self.mlp(self.norm2(x)) * self.gamma_2)


class ResMLP(ImageClassifier):
    """Classifies images [batch, in_chans, height, width] of exactly `img_size`.

    Args:
        drop_rate: dropout on the output of each MLP.
        drop_path_rate: the stochastic depth of every block.
        init_scale: the first value of the vectors that scale the branches.
        loss_func: `loss_func(scores, labels)` replaces the cross-entropy.
    """

    @configurable
    def __init__(
        self,
        img_size: Size = 224,
        patch_size: Size = 16,
        in_chans: int = 3,
        embed_dim: int = 768,
        depth: int = 12,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        init_scale: float = 1e-4,
        num_classes: int = 1000,
        loss_func: Callable[..., flow.Tensor] | None = None,
        *unexpected: Any,
        **unknown: Any,
    ) -> None:
        super().__init__()
        self.settings = checked_arguments(locals())
        self.num_classes, self.embed_dim, self.num_features = num_classes, embed_dim, embed_dim
        self.patch_embed = whole_patches(img_size, patch_size, in_chans, embed_dim)
        self.blocks = BlockList(
            ResMLPBlock(
                embed_dim, self.patch_embed.num_patches, drop_rate, drop_path_rate, init_scale, layer_idx
            )
            for layer_idx in range(depth)
        )
        self.norm = Affine(embed_dim, layer_idx=-1)
        self.head = class_head(embed_dim, num_classes, INIT, "num_classes")
        self.loss_func = class_loss if loss_func is None else loss_func

    def forward_features(self, x: flow.Tensor) -> flow.Tensor:
        """The last block's output, [batch, patches, embed_dim]."""
        x = self.patch_embed(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward_head(self, x: flow.Tensor) -> flow.Tensor:
        return self.head(sharding.replicate(self.norm(x)).mean(1))
