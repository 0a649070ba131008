"""Small tensor helpers that keep track of where a tensor lies. The kernels and the layers share them."""

import math
from collections.abc import Iterable

from libai.runtime import flow


def as_int64(x: flow.Tensor) -> flow.Tensor:
    return x if x.dtype == flow.int64 else x.to(flow.int64)


def split_like(x: flow.Tensor, like: flow.Tensor, axes: Iterable[int]) -> flow.Tensor:
    """`x`, split wherever `like` is split on one of `axes`, and otherwise whole.

    Without this, a OneFlow op that gets one split operand and one whole may choose to gather the split one.
    """
    if not x.is_global:
        return x
    splits = [flow.sbp.split(axis) for axis in axes]
    return x.to_global(sbp=[sbp if sbp in splits else flow.sbp.broadcast for sbp in like.sbp])


def arange(size: int, like: flow.Tensor) -> flow.Tensor:
    """0 .. size - 1 as int64, whole on every device that holds `like`."""
    if like.is_global:
        sbp = [flow.sbp.broadcast] * len(like.sbp)
        return flow.arange(size, dtype=flow.int64, placement=like.placement, sbp=sbp)
    return flow.arange(size, dtype=flow.int64, device=like.device)


def count_head_shards(query: flow.Tensor) -> int:
    """Among how many ranks the heads of [batch, length, heads, d] are split."""
    if query.is_local:
        return 1
    sizes = zip(query.placement.ranks.shape, query.sbp, strict=True)
    return math.prod(size for size, sbp in sizes if sbp == flow.sbp.split(2))


def repeat_heads(x: flow.Tensor, query: flow.Tensor) -> flow.Tensor:
    """Grouped keys or values [batch, length, groups, d], with a copy for each of the query's heads."""
    batch, length, groups, width = x.shape
    heads, axes = query.shape[2], (0,) if groups % count_head_shards(query) else (0, 2)
    repeated = split_like(flow.cat([split_like(x, query, axes)] * (heads // groups), dim=3), query, axes)
    return split_like(repeated.reshape(batch, length, heads, width), query, (0, 2))
