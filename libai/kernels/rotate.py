"""Rotary position embedding."""

import math

from libai.kernels.ops import arange, as_int64, split_like
from libai.kernels.table import choose
from libai.runtime import flow


def rotary(x: flow.Tensor, positions: flow.Tensor | None = None, base: float = 10000.0) -> flow.Tensor:
    """Turn each pair of features (i, i + d / 2) of [batch, length, heads, d] by position / base^(2i / d).

    `positions` is [batch or 1, length], and counts from 0 by default.
    """
    if x.ndim != 4 or x.shape[3] % 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be [batch, length, heads, an even width]")
    batch, length = x.shape[:2]
    if positions is not None and tuple(positions.shape) not in ((batch, length), (1, length)):
        raise ValueError(f"positions has shape {tuple(positions.shape)}; it must be [{batch} or 1, {length}]")
    if kernel := choose("rotary", x):
        return kernel(x, None if positions is None else as_int64(positions), base)
    return _from_ordinary_ops(x, positions, base)


def _from_ordinary_ops(x: flow.Tensor, positions: flow.Tensor | None, base: float) -> flow.Tensor:
    length, half = x.shape[1], x.shape[3] // 2
    if positions is None:
        positions = arange(length, x).reshape(1, length)
    rates = flow.exp(arange(half, x).to(flow.float64) * (-math.log(base) / half)).to(x.dtype)
    angles = positions.to(x.dtype).reshape(positions.shape[0], length, 1, 1) * rates
    cos, sin = flow.cos(angles), flow.sin(angles)
    first, second = x.chunk(2, dim=3)
    return split_like(flow.cat([first * cos - second * sin, second * cos + first * sin], dim=3), x, (0, 1, 2))
