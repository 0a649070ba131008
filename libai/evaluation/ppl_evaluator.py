"""Mean loss and perplexity."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from libai.errors import ModelError
from libai.evaluation.base import DatasetEvaluator
from libai.evaluation.utils import to_numpy


class PPLEvaluator(DatasetEvaluator):
    """For each scalar output with "loss" in its key: `<key>`, its mean, and `<key>_PPL`, the exp of that.

    A batch counts by `outputs.weights[key]` (its scored tokens) where that is given, else by its rows.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        losses = {key: to_numpy(value) for key, value in outputs.items() if "loss" in key}
        losses = {key: value for key, value in losses.items() if value.size == 1}
        if not losses:
            raise ModelError(
                f'PPLEvaluator needs a scalar output with "loss" in its name, but the model returned '
                f"{list(outputs)}. Return the loss in evaluation too, or set train.evaluation.evaluator."
            )
        rows = next((x.shape[0] for x in inputs.values() if len(getattr(x, "shape", ()))), 1)
        for key, loss in losses.items():
            weight = float(getattr(outputs, "weights", {}).get(key, rows))
            if weight > 0:  # with nothing scored, the loss may be 0/0
                self._sums[key] += loss.item() * weight
                self._weights[key] += weight

    def evaluate(self) -> dict[str, float]:
        results = {}
        for key, total in self._sums.items():
            results[key] = mean = total / self._weights[key]
            try:
                results[f"{key}_PPL"] = math.exp(mean)
            except OverflowError:
                results[f"{key}_PPL"] = math.inf
        return results
