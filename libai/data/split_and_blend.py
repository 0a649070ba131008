"""Cut data sets into train, validation and test parts, and blend them by weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from libai.data.identity import fingerprint
from libai.data.seeding import current_epoch, in_epoch, is_deterministic
from libai.errors import ConfigError
from libai.runtime import flow


class DatasetPart(flow.utils.data.Dataset):
    """A range of a data set's samples, repeated as needed to reach `length`."""

    def __init__(self, dataset: Any, rows: range, length: int) -> None:
        self.dataset, self.rows, self.length = dataset, rows, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        # Each epoch goes on where the last one stopped, so that all rows are repeated equally often.
        epoch, row = divmod(current_epoch() * self.length + range(self.length)[index], len(self.rows))
        with in_epoch(epoch):
            return self.dataset[self.rows[row]]

    @property
    def deterministic(self) -> bool:
        return is_deterministic(self.dataset)

    @property
    def fingerprint(self) -> str:
        return f"{fingerprint(self.dataset)}[{self.rows.start}:{self.rows.stop}]/{self.length}"


def shares(key: str, values: Any, count: int) -> list[Fraction]:
    """Numbers scaled to sum to 1, exactly, so that 0.7 of 10 samples is 7."""
    try:
        numbers = [] if isinstance(values, str) else [Fraction(str(value)) for value in values]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or min(numbers) < 0 or not any(numbers):
        raise ConfigError(
            f"{key}={values} must be a list of {count} numbers, none negative and not all zero."
        )
    return [number / sum(numbers) for number in numbers]


def cut(count: int, ratios: Sequence[Fraction]) -> list[range]:
    """Consecutive runs of `count` things, in these ratios."""
    bounds = [0, *(round(share * count) for share in itertools.accumulate(ratios))]
    return [range(a, b) for a, b in itertools.pairwise(bounds)]


def split(dataset: Any, ratios: Sequence[Fraction]) -> list[Any]:
    """By documents where the data set has them, so that no text is in two parts; else by samples."""
    if hasattr(dataset, "split_documents"):
        return dataset.split_documents(ratios)
    return [DatasetPart(dataset, rows, len(rows)) for rows in cut(len(dataset), ratios)]


def blend(parts: Sequence[Any], weights: Sequence[Fraction]) -> list[Any]:
    """Lengthen parts until their sizes follow the weights. Shortening would hide samples for good."""
    used = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
    total = max(len(part) / weight for part, weight in used)
    lengths = [(part, math.ceil(total * weight)) for part, weight in used]
    return [part if n == len(part) else DatasetPart(part, range(len(part)), n) for part, n in lengths]
