"""Which sample stands at a position of the run, computed from the position and the seed alone."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

_BLOCK = 2048  # positions computed at once, which spreads NumPy's cost per call over many batches
_ROUNDS = 8


def sample_indices(start: int, count: int, size: int, seed: int, shuffle: bool) -> list[int]:
    """The indices at positions start .. start + count, where each epoch is an order of `size` samples."""
    positions = range(start, start + count)
    if not shuffle:
        return [position % size for position in positions]
    return [_block(position // _BLOCK, size, seed)[position % _BLOCK] for position in positions]


@lru_cache(maxsize=16)
def _block(number: int, size: int, seed: int) -> list[int]:
    """A keyed Feistel network permutes a range without storing it, so any size starts at once."""
    positions = np.arange(number * _BLOCK, (number + 1) * _BLOCK, dtype=np.uint64)
    epochs, values = np.divmod(positions, np.uint64(size))
    keys = _mix(_mix(np.full_like(epochs, seed % 2**64)) + epochs)
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    shift, mask = np.uint64(half), np.uint64(2**half - 1)
    # The network covers a power of four. Applying it again to what falls outside keeps it one-to-one.
    outside = np.arange(_BLOCK)
    while outside.size:
        left, right, key = values[outside] >> shift, values[outside] & mask, keys[outside]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[outside] = (left << shift) | right
        outside = outside[values[outside] >= np.uint64(size)]
    return values.tolist()


def _mix(x: np.ndarray) -> np.ndarray:
    """One step of SplitMix64. Unlike NumPy's generators it cannot change with a library version."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
