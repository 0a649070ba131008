"""Cut data sets into train, validation and test parts, and blend them by weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from libai.data.identity import fingerprint
from libai.data.seeding import is_deterministic
from libai.errors import ConfigError
from libai.runtime import flow


class DatasetPart(flow.utils.data.Dataset):
    """A range of a data set's samples, repeated as needed to reach `length`."""

    def __init__(self, dataset: Any, rows: range, length: int) -> None:
        self.dataset, self.rows, self.length = dataset, rows, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.rows[range(self.length)[index] % len(self.rows)]]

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


def split(dataset: Any, ratios: Sequence[Fraction]) -> list[DatasetPart]:
    bounds = [0, *(round(share * len(dataset)) for share in itertools.accumulate(ratios))]
    return [DatasetPart(dataset, range(a, b), b - a) for a, b in itertools.pairwise(bounds)]


def blend(parts: Sequence[DatasetPart], weights: Sequence[Fraction]) -> list[DatasetPart]:
    """Lengthen parts until their sizes follow the weights. Shortening would hide samples for good."""
    used = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
    total = max(len(part) / weight for part, weight in used)
    return [DatasetPart(part.dataset, part.rows, math.ceil(total * weight)) for part, weight in used]
