"""The vision transformer: image patches and a class token through pre-norm blocks."""

from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig

from libai.config import configurable, instantiate
from libai.errors import ConfigError
from libai.layers import Dropout, LayerNorm, PatchEmbedding, TransformerLayer
from libai.layers.class_loss import check_problem_type, class_loss
from libai.layers.parameters import create_parameter
from libai.models.utils.heads import class_head, class_outputs
from libai.models.utils.image_classifier import BlockList, init_weights
from libai.models.utils.keywords import arguments_in, keywords_from
from libai.models.utils.sequences import token_at
from libai.models.utils.weight_init import init_method_normal
from libai.parallel import sharding
from libai.runtime import flow, nn


class VisionTransformer(nn.Module):
    """Classifies images. It takes a `cfg`, or the same names as arguments, and keeps them in `settings`.

    Args:
        img_size, patch_size: one number, or (height, width).
        depth: the number of blocks.
        mlp_ratio: the inner width of the MLPs, as a multiple of `embed_dim`.
        drop_rate, attn_drop_rate: dropout on the embeddings and branches, and on the attention weights.
        drop_path_rate: that of the last block. It rises from 0 in the first.
        loss_func: is called with (scores, labels) in place of the usual loss, in training only.
        problem_type: chooses the usual loss, as in `class_loss`.

    Shapes:
        images: [batch, in_chans, height, width].
        labels: class numbers [batch], or [batch, num_classes].
        With labels it returns the scalar "cls_loss". Unless it is training on labels, it returns
        "prediction_scores" [batch, num_classes].
    """

    problem_type: str | None = None

    @configurable
    def __init__(
        self,
        img_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
        in_chans: int = 3,
        embed_dim: int = 192,
        depth: int = 12,
        num_heads: int = 3,
        mlp_ratio: float = 4.0,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        num_classes: int = 1000,
        loss_func: Callable[..., flow.Tensor] | None = None,
        *,
        layernorm_eps: float = 1e-5,
        activation: str = "gelu",
        problem_type: str | None = None,
    ) -> None:
        super().__init__()
        self.settings = arguments_in(locals())
        self.img_size, self.num_classes, self.embed_dim = img_size, num_classes, embed_dim
        init = init_method_normal(0.02)
        self.patch_embed = patches = PatchEmbedding(img_size, patch_size, in_chans, embed_dim)
        if any(size % patch for size, patch in zip(patches.img_size, patches.patch_size, strict=True)):
            raise ConfigError(
                f"patch_size={patch_size} does not divide img_size={img_size}, so each image's edge would be lost."
            )
        self.cls_token = create_parameter((1, 1, embed_dim), init, 0)
        self.pos_embed = create_parameter((1, patches.num_patches + 1, embed_dim), init, 0)
        self.pos_drop = Dropout(drop_rate)
        self.blocks = BlockList(
            TransformerLayer(
                embed_dim,
                int(embed_dim * mlp_ratio + 1e-6),  # a ratio such as 48 / 11 is not exact
                num_heads,
                attention_dropout_prob=attn_drop_rate,
                output_dropout_prob=drop_rate,
                drop_path_prob=drop_path_rate * layer_idx / max(depth - 1, 1),
                layernorm_epsilon=layernorm_eps,
                init_method=init,
                layer_idx=layer_idx,
                allow_uneven_heads=True,  # the default size has 3
                activation=activation,
            )
            for layer_idx in range(depth)
        )
        self.norm = LayerNorm(embed_dim, layernorm_eps, layer_idx=-1)
        self.head = class_head(embed_dim, num_classes, init, "num_classes")
        self.loss_func, self.problem_type = loss_func, check_problem_type(problem_type, num_classes)
        if loss_func is None and problem_type is None:
            self.loss_func = class_loss  # for a subclass's own `forward` to call

    @classmethod
    def from_config(cls, cfg: DictConfig) -> dict[str, Any]:
        keywords = keywords_from(cfg, VisionTransformer)
        return {**keywords, "loss_func": instantiate(keywords.get("loss_func"))}

    def _init_weights(self, module: nn.Module) -> None:
        """For `model.apply`."""
        init_weights(module)

    def no_weight_decay(self) -> set[str]:
        """The parameters that ViT recipes leave out of weight decay. Name them in `optim.params.overrides`."""
        return {"pos_embed", "cls_token"}

    def forward_features(self, x: flow.Tensor) -> flow.Tensor:
        """The last block's output, [batch, 1 + patches, embed_dim]."""
        x = self.patch_embed(x)
        first = x.detach()[:, :1] * 0 + sharding.gather_weight(self.cls_token)  # split by rows as `x` is
        x = self.pos_drop(flow.cat([first, x], dim=1) + sharding.gather_weight(self.pos_embed))
        for block in self.blocks:
            x = block(x)
        return x

    def forward_head(self, x: flow.Tensor) -> flow.Tensor:
        return self.head(self.norm(token_at(x, 0)))

    def forward(self, images: flow.Tensor, labels: flow.Tensor | None = None) -> dict[str, flow.Tensor]:
        scores = self.forward_head(self.forward_features(images))
        if self.loss_func is None or self.loss_func is class_loss:
            return class_outputs(scores, labels, self.training, self.problem_type)
        if labels is None or not self.training:
            return {"prediction_scores": scores}
        return {"cls_loss": self.loss_func(scores, sharding.to_stage(labels, -1))}
