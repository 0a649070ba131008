"""What the evaluation loop asks of an evaluator."""

from collections.abc import Iterable, Mapping
from typing import Any

from libai.errors import ConfigError


class DatasetEvaluator:
    """Turns a data set's batches into metrics: `reset`, then `process` for each batch, then `evaluate`."""

    def reset(self) -> None:
        pass

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        """Take in one batch, as dicts of local tensors without padding rows. Only rank 0 calls this."""

    def evaluate(self) -> Mapping[str, Any] | None:
        """A dict of numbers, which may be nested. Every rank calls this, and rank 0's answer counts."""
        return None


class DatasetEvaluators(DatasetEvaluator):
    """Several evaluators over one pass of the data, with their results merged."""

    def __init__(self, evaluators: Iterable[DatasetEvaluator]) -> None:
        self._evaluators = list(evaluators)

    def reset(self) -> None:
        for evaluator in self._evaluators:
            evaluator.reset()

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for evaluator in self._evaluators:
            evaluator.process(inputs, outputs)

    def evaluate(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for evaluator in self._evaluators:
            results = evaluator.evaluate() or {}
            if repeated := sorted(merged.keys() & results.keys()):
                raise ConfigError(
                    f"{type(evaluator).__name__} reports {repeated}, as an earlier evaluator does. "
                    "Give each result its own name."
                )
            merged.update(results)
        return merged
