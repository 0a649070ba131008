"""Scaled dot-product attention."""

import math

from libai.kernels.basic import softmax
from libai.kernels.masks import DropoutKey, describe_mask, dropout
from libai.kernels.ops import arange, repeat_heads, split_like
from libai.kernels.table import choose
from libai.runtime import flow

_MASKED_SCORE = -10000.0


def attention(
    query: flow.Tensor,
    key: flow.Tensor | None = None,
    value: flow.Tensor | None = None,
    *,
    mask: flow.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    bias: flow.Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_key: DropoutKey | None = None,
) -> flow.Tensor:
    """Attend from [batch, queries, heads, d] to [batch, keys, groups, d]; returns the shape of the first.

    Each of the `groups` heads of keys and values serves as many neighbouring query heads.
    Without `key` and `value`, `query` is [batch, length, heads, 3 * d] and holds all three side by side.
    `bias` is [1, heads, queries, keys], and is added to the scaled scores.
    `mask` is [batch or 1, 1, queries or 1, keys]; where it is zero the score becomes -10000.
    `causal` lines the last query up with the last key. `scale` defaults to 1 / sqrt(d).
    """
    width = _check_shapes(query, key, value, bias, mask, causal)
    if dropout_p and dropout_key is None:
        raise ValueError(f"attention with dropout_p={dropout_p} needs a dropout_key")
    if scale is None:
        scale = 1 / math.sqrt(width)
    if mask is not None and mask.dtype != flow.bool:
        mask = mask != 0
    inputs = (query,) if key is None else (query, key, value)
    dropout_key = dropout_key if dropout_p else None
    if kernel := choose("attention", *inputs, bias):
        dropped = None if dropout_key is None else describe_mask(dropout_p, dropout_key, query.shape[0])
        return kernel(inputs, bias, mask, bool(causal), float(scale), dropped)
    if key is not None and key.shape[2] != query.shape[2]:
        inputs = (query, *(repeat_heads(x, query) for x in (key, value)))
    return _from_ordinary_ops(inputs, bias, mask, bool(causal), float(scale), dropout_p, dropout_key)


def _check_shapes(
    query: flow.Tensor,
    key: flow.Tensor | None,
    value: flow.Tensor | None,
    bias: flow.Tensor | None,
    mask: flow.Tensor | None,
    causal: bool,
) -> int:
    """Returns the width of a head."""
    if query.ndim != 4:
        raise ValueError(f"query has shape {tuple(query.shape)}; it must be [batch, length, heads, width]")
    batch, queries, heads, width = query.shape
    if key is None and value is None:
        if width % 3:
            raise ValueError(f"a packed query's last axis holds q, k and v, but 3 does not divide {width}")
        keys, width = queries, width // 3
    elif key is None or value is None:
        raise ValueError("attention needs both key and value, or neither")
    else:
        keys, groups = (key.shape[1], key.shape[2]) if key.ndim == 4 else (0, 0)
        if not key.shape == value.shape == (batch, keys, groups, width) or not groups or heads % groups:
            shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
            raise ValueError(
                "query, key and value may differ only in the query's length, and in its having a multiple "
                f"of their heads, but are {shapes}"
            )
    if keys == 0 or width == 0:
        raise ValueError(f"attention needs keys to attend to, but has {keys} of width {width}")
    if causal and queries > keys:
        raise ValueError(f"causal attention from {queries} queries needs at least as many keys, not {keys}")
    if bias is not None and tuple(bias.shape) != (1, heads, queries, keys):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be {(1, heads, queries, keys)}")
    if mask is not None:
        shape = tuple(mask.shape)
        if shape not in [(b, 1, q, keys) for b in (batch, 1) for q in (queries, 1)]:
            raise ValueError(f"mask has shape {shape}; it must be [{batch} or 1, 1, {queries} or 1, {keys}]")
    return width


def _from_ordinary_ops(
    inputs: tuple[flow.Tensor, ...],
    bias: flow.Tensor | None,
    mask: flow.Tensor | None,
    causal: bool,
    scale: float,
    p: float,
    key: DropoutKey | None,
) -> flow.Tensor:
    if len(inputs) == 1:
        inputs = inputs[0].chunk(3, dim=3)
    q, k, v = (x.permute(0, 2, 1, 3) for x in inputs)
    scores = flow.matmul(q, k, transpose_b=True, alpha=scale)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        keep = mask.to(scores.dtype)
        scores = scores * keep + (1 - keep) * _MASKED_SCORE
    if causal:
        queries, keys = scores.shape[2:]
        seen = arange(keys, q).reshape(1, keys) <= arange(queries, q).reshape(queries, 1) + (keys - queries)
        scores = scores + flow.log(seen.to(scores.dtype))  # 0 or -inf
    weights = softmax(scores)
    if key is not None:
        weights = dropout(weights, p, key)
    return split_like(flow.matmul(weights, v).permute(0, 2, 1, 3).contiguous(), inputs[0], (0, 2))
