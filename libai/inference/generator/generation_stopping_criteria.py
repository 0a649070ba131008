"""Rules that end a search, under transformers' names.

Each is called as `criterion(input_ids, scores)` after a step's token was added. It returns a bool for the whole
batch, or a bool for each row.
"""

import time
from typing import Any

import numpy as np

from libai.inference.arrays import to_array, to_kind_of


class StoppingCriteria:
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(input_ids, scores).")


class MaxLengthCriteria(StoppingCriteria):
    """Stops at `max_length` tokens, counting the prompt."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length

    def __call__(self, input_ids: Any, scores: Any) -> bool:
        return input_ids.shape[-1] >= self.max_length


class MaxTimeCriteria(StoppingCriteria):
    """Stops `max_time` seconds after `initial_timestamp`, a `time.time()` that is by default the present one."""

    def __init__(self, max_time: float, initial_timestamp: float | None = None) -> None:
        self.max_time = max_time
        self.initial_timestamp = time.time() if initial_timestamp is None else initial_timestamp

    def __call__(self, input_ids: Any, scores: Any) -> bool:
        return time.time() - self.initial_timestamp > self.max_time


class StoppingCriteriaList(list):
    """Stops a row as soon as any of its criteria does."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        stops = np.array(False)
        for criterion in self:
            stops = np.logical_or(stops, to_array(criterion(input_ids, scores)))
        return to_kind_of(stops, input_ids) if stops.ndim else bool(stops)

    @property
    def max_length(self) -> int | None:
        return min((each.max_length for each in self if isinstance(each, MaxLengthCriteria)), default=None)
