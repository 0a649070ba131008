"""Rectangular parts of a tensor. A box is one slice per axis, in the whole tensor's coordinates."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

Box = tuple[slice, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if all(part.start < part.stop for part in box) else None


def within(box: Box, outer: Box) -> tuple:
    """The index of `box` in an array that holds `outer`. It gives a view, also of a scalar."""
    return (*(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)), ...)


def split(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into runs of at most `limit` elements that follow each other in row-major order."""
    if volume(box) <= limit:
        if volume(box):
            yield box
        return
    first, rest = box[0], box[1:]
    rows = max(1, limit // volume(rest))
    for start in range(first.start, first.stop, rows):
        for tail in split(rest, limit):
            yield (slice(start, min(start + rows, first.stop)), *tail)


def tile(parts: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether `parts`, which lie inside `shape`, cover each element exactly once.

    A box is a signed sum of the orthants that start at its corners, so all corners but the origin must
    cancel. That takes one pass, where comparing pairs would be quadratic.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for box in parts:
        ends = [
            [(part.start, 1), (part.stop, -1)][: 1 + (part.stop < size)]
            for part, size in zip(box, shape, strict=True)
        ]
        for corner in itertools.product(*ends):
            corners[tuple(index for index, _ in corner)] += math.prod(sign for _, sign in corner)
    expected = {(0,) * len(shape): 1} if math.prod(shape) else {}
    return {corner: count for corner, count in corners.items() if count} == expected
