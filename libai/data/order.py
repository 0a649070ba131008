"""Which sample stands at a position of the run, computed from the position and the seed alone."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

_BLOCK = 2048  # positions computed at once, which spreads NumPy's cost per call over many batches
_ROUNDS = 8
_ALL = 2**64 - 1


def sample_indices(start: int, count: int, size: int, seed: int, shuffle: bool) -> list[int]:
    """The indices at positions start .. start + count, where each epoch is an order of `size` samples."""
    positions = range(start, start + count)
    if not shuffle:
        return [position % size for position in positions]
    return [_block(position // _BLOCK, size, seed)[position % _BLOCK] for position in positions]


def sample_index(position: int, size: int, seed: int) -> int:
    """One shuffled index. For scattered positions this is quicker than `sample_indices`."""
    epoch, value = divmod(position, size)
    while (value := _permute(value, epoch, size, seed)) >= size:
        pass
    return value


@lru_cache(maxsize=16)
def _block(number: int, size: int, seed: int) -> list[int]:
    positions = np.arange(number * _BLOCK, (number + 1) * _BLOCK, dtype=np.uint64)
    epochs, values = np.divmod(positions, np.uint64(size))
    outside = np.arange(_BLOCK)
    while outside.size:
        values[outside] = _permute(values[outside], epochs[outside], size, seed)
        outside = outside[values[outside] >= np.uint64(size)]
    return values.tolist()


def _permute(value: Any, epoch: Any, size: int, seed: int) -> Any:
    """A keyed Feistel network permutes a range without storing it, so any size starts at once.

    It covers a power of four. Applying it again to what falls beyond `size` keeps it one-to-one.
    Values and epochs are Python integers, or arrays of uint64.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask, key = 2**half - 1, _mix(_mix(int(seed) & _ALL) + epoch)
    left, right = value >> half, value & mask
    for _ in range(_ROUNDS):
        key = _mix(key)
        left, right = right, left ^ (_mix(right ^ key) & mask)
    return (left << half) | right


def _mix(x: Any) -> Any:
    """One step of SplitMix64. Unlike NumPy's generators it cannot change with a library version."""
    x = (x + 0x9E3779B97F4A7C15) & _ALL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & _ALL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & _ALL
    return x ^ (x >> 31)
