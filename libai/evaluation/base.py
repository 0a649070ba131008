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
    """Feeds one pass over the data to several evaluators, and reports all their metrics as one dict.

    Args:
        evaluators: Their metrics must have distinct names.
    """

    def __init__(self, evaluators: Iterable[DatasetEvaluator]) -> None:
        self._evaluators = list(evaluators)

    def _ask_all(self, method: str, *arguments: Any) -> list[tuple[str, Any]]:
        """Call one method of every member. Returns each member's class name with its answer."""
        return [(type(each).__name__, getattr(each, method)(*arguments)) for each in self._evaluators]

    def reset(self) -> None:
        self._ask_all("reset")

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self._ask_all("process", inputs, outputs)

    def evaluate(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for member, answer in self._ask_all("evaluate"):
            if repeated := sorted(metrics.keys() & set(answer or ())):
                raise ConfigError(
                    f"{member} reports {repeated}, as an earlier evaluator does. Give each result its own name."
                )
            metrics.update(answer or {})
        return metrics
