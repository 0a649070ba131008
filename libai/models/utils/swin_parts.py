"""The frame that both versions of Swin share: attention within windows, blocks, merging and stages."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from libai import kernels
from libai.errors import ConfigError
from libai.kernels.ops import arange
from libai.layers import MLP, Dropout, DropPath, Linear
from libai.layers.class_loss import class_loss
from libai.layers.dropout import dropout_key
from libai.layers.parameters import create_parameter
from libai.models.utils.heads import class_head
from libai.models.utils.image_classifier import INIT, ImageClassifier, whole_patches
from libai.models.utils.windows import Windows, constant
from libai.parallel import sharding
from libai.runtime import flow, nn, private
from libai.utils.checks import check_probability

Settings = SimpleNamespace  # the arguments of the model's constructor


class WindowAttention(nn.Module):
    """Self attention on [batch, tokens, dim], where each token sees only those of its own window.

    A subclass defines `offset_biases`. The rows of `qkv` are ordered [q, k, v][head], so a split
    by rows is no split by heads: tensor ranks share the two projections, and each computes all the scores.
    """

    def __init__(
        self, dim: int, num_heads: int, windows: Windows, settings: Settings, qkv_bias: bool, layer_idx: int
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ConfigError(
                f"num_heads={list(settings.num_heads)} gives {num_heads} heads to a stage of width {dim}. Each "
                f"number must divide its stage's width, which starts at embed_dim={settings.embed_dim} and doubles."
            )
        self.num_heads, self.windows, self.layer_idx = num_heads, windows, layer_idx
        self.scale = (dim // num_heads) ** -0.5
        self.attn_drop_rate = check_probability("attn_drop_rate", settings.attn_drop_rate)
        self.qkv = Linear(dim, 3 * dim, qkv_bias, "col", INIT, layer_idx=layer_idx)
        self.proj = Linear(dim, dim, True, "row", INIT, layer_idx=layer_idx)
        self.proj_drop = Dropout(settings.drop_rate)
        self.register_buffer("relative_position_index", constant(windows.offset_index(), layer_idx))
        self.register_buffer("window_order", constant(windows.order(), layer_idx), persistent=False)
        self.register_buffer("window_places", constant(windows.places(), layer_idx), persistent=False)

    def prepare(self, query: flow.Tensor, key: flow.Tensor, value: flow.Tensor) -> Sequence[flow.Tensor]:
        """A subclass may change the projections, each [batch, tokens, dim], before they are multiplied."""
        return query, key, value

    def _position_bias(self, mask: flow.Tensor | None) -> flow.Tensor:
        """[1, windows * heads, queries, keys]."""
        bias = private.gather(self.offset_biases(), self.relative_position_index, axis=0).permute(2, 0, 1)
        if mask is None:  # zeros, which repeat the bias for each window
            mask = arange(self.windows.count, bias).to(bias.dtype).reshape(-1, 1, 1) * 0
        return (bias.unsqueeze(0) + mask.unsqueeze(1)).flatten(0, 1).unsqueeze(0)

    def forward(self, x: flow.Tensor, mask: flow.Tensor | None = None) -> flow.Tensor:
        """`mask` [windows, queries, keys] is added to the scores."""
        x, windows = sharding.replicate(x), self.windows
        batch, _, dim = x.shape
        if windows.padded != (windows.height, windows.width):
            x = flow.cat([x, x.detach()[:, :1] * 0], dim=1)  # the token that all padding repeats
        # To the kernel, each window is a further set of heads. The first axis thus remains the batch, which
        # data ranks split and by which dropout numbers its masks.
        shape = batch, windows.size**2, windows.count * self.num_heads, dim // self.num_heads
        qkv = sharding.replicate(self.qkv(private.gather(x, self.window_order, axis=1)))
        parts = [part.reshape(*shape) for part in self.prepare(*qkv.chunk(3, dim=2))]
        dropout_p = self.attn_drop_rate if self.training else 0.0
        context = kernels.attention(
            *parts,
            scale=self.scale,
            bias=self._position_bias(mask),
            dropout_p=dropout_p,
            dropout_key=dropout_key(parts[0], batch_first=True) if dropout_p else None,
        ).reshape(batch, windows.size**2 * windows.count, dim)
        context = sharding.replicate(private.gather(context, self.window_places, axis=1))
        return self.proj_drop(self.proj(context))


def _output_norm(dim: int, settings: Settings, layer_idx: int) -> nn.Module:
    """A norm of a block, or the last one. As in transformers, `layernorm_eps` applies to these only."""
    eps = {} if settings.layernorm_eps == 1e-5 else {"eps": settings.layernorm_eps}
    return settings.norm_layer(dim, layer_idx=layer_idx, **eps)


class WindowBlock(nn.Module):
    """The parts of a block on [batch, tokens, dim]. Each version's `forward` says where the norms go."""

    def __init__(self, attn: WindowAttention, dim: int, drop_path: float, settings: Settings) -> None:
        super().__init__()
        self.layer_idx = layer_idx = attn.layer_idx
        self.norm1 = _output_norm(dim, settings, layer_idx)
        self.attn = attn
        self.drop_path = DropPath(drop_path)
        self.norm2 = _output_norm(dim, settings, layer_idx)
        inner = int(dim * settings.mlp_ratio)
        self.mlp = MLP(
            dim, inner, settings.drop_rate, INIT, layer_idx=layer_idx, activation=settings.activation
        )
        self.register_buffer(
            "attn_mask", constant(attn.windows.mask(), layer_idx) if attn.windows.shift else None
        )


class PatchMerging(nn.Module):
    """Joins each 2 x 2 tokens of a `grid`: [batch, tokens, dim] becomes [batch, tokens / 4, 2 * dim]."""

    def __init__(
        self, grid: tuple[int, int], dim: int, norm_layer: Any, norm_first: bool, layer_idx: int
    ) -> None:
        super().__init__()
        self.grid, self.norm_first, self.layer_idx = grid, norm_first, layer_idx
        self.reduction = Linear(4 * dim, 2 * dim, bias=False, init_method=INIT, layer_idx=layer_idx)
        self.norm = norm_layer((4 if norm_first else 2) * dim, layer_idx=layer_idx)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        (batch, tokens, dim), (height, width) = x.shape, self.grid
        x = sharding.replicate(x).reshape(batch, height // 2, 2, width // 2, 2, dim)
        x = x.permute(0, 1, 3, 4, 2, 5).reshape(batch, tokens // 4, 4 * dim)  # (row, column): 00, 10, 01, 11
        return self.reduction(self.norm(x)) if self.norm_first else self.norm(self.reduction(x))


class Stage(nn.Module):
    """Blocks on one size of map, and then the merging for the next stage, if there is one."""

    holds_blocks = True  # so recomputation takes each block, and not the stage as a whole

    def __init__(self, blocks: Sequence[nn.Module], downsample: nn.Module | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        for block in self.blocks:
            x = block(x)
        return x if self.downsample is None else self.downsample(x)


def _check_stages(settings: Settings, grid: tuple[int, int]) -> None:
    depths, num_heads = list(settings.depths), list(settings.num_heads)
    if not depths or min(depths) < 1 or len(num_heads) < len(depths):
        raise ConfigError(
            f"Each stage needs at least one block and a number of heads, but depths={depths} and num_heads={num_heads}."
        )
    if settings.window_size < 1:
        raise ConfigError(f"window_size must be at least 1, not {settings.window_size}.")
    if any(side % (factor := 2 ** (len(depths) - 1)) for side in grid):
        raise ConfigError(
            f"img_size={settings.img_size} gives {grid[0]} x {grid[1]} patches, and the {len(depths)} stages of "
            f"depths={depths} halve that between them. Choose a size that is a multiple of {factor} patches."
        )


class SwinFrame(ImageClassifier):
    """`make_block(stage, dim, windows, drop_path, settings, layer_idx)` makes a block of the version at hand."""

    def __init__(
        self, arguments: dict[str, Any], make_block: Callable[..., WindowBlock], norm_first: bool
    ) -> None:
        super().__init__()
        self.settings, settings = arguments, Settings(**arguments)
        self.num_classes, dim, depths = settings.num_classes, settings.embed_dim, list(settings.depths)
        patch_norm = settings.norm_layer if settings.patch_norm else None
        self.patch_embed = whole_patches(
            settings.img_size, settings.patch_size, settings.in_chans, dim, patch_norm
        )
        grid = self.patch_embed.grid_size
        _check_stages(settings, grid)
        shape = 1, self.patch_embed.num_patches, dim
        self.absolute_pos_embed = create_parameter(shape, INIT, 0) if settings.ape else None
        self.pos_drop = Dropout(settings.drop_rate)
        self.layers = nn.ModuleList()
        for stage, depth in enumerate(depths):
            blocks, downsample = [], None
            for index in range(depth):
                layer_idx = sum(depths[:stage]) + index
                windows = Windows.of_block(grid, settings.window_size, index)
                drop_path = settings.drop_path_rate * layer_idx / max(sum(depths) - 1, 1)
                blocks.append(make_block(stage, dim, windows, drop_path, settings, layer_idx))
            if stage < len(depths) - 1:
                downsample = PatchMerging(grid, dim, settings.norm_layer, norm_first, layer_idx)
                grid, dim = (grid[0] // 2, grid[1] // 2), 2 * dim
            self.layers.append(Stage(blocks, downsample))
        self.embed_dim, self.num_features = settings.embed_dim, dim
        self.norm = _output_norm(dim, settings, -1)
        self.head = class_head(dim, settings.num_classes, INIT, "num_classes")
        self.loss_func = class_loss if settings.loss_func is None else settings.loss_func

    def forward_features(self, x: flow.Tensor) -> flow.Tensor:
        """The mean of the last stage's normalised tokens, [batch, num_features]."""
        x = self.patch_embed(x)
        if self.absolute_pos_embed is not None:
            x = x + sharding.gather_weight(self.absolute_pos_embed)
        x = self.pos_drop(x)
        for stage in self.layers:
            x = stage(x)
        return sharding.replicate(self.norm(x)).mean(1)

    def forward_head(self, x: flow.Tensor) -> flow.Tensor:
        return self.head(x)
