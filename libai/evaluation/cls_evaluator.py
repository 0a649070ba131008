"""Top-k accuracy."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from libai.errors import ConfigError, DataError, ModelError
from libai.evaluation.base import DatasetEvaluator
from libai.evaluation.utils import to_numpy


def scores_and_labels(
    evaluator: DatasetEvaluator, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    name = type(evaluator).__name__
    if "prediction_scores" not in outputs:
        raise ModelError(
            f"{name} needs the output 'prediction_scores', but the model returned {list(outputs)}. "
            "Return it in evaluation, or set train.evaluation.evaluator (PPLEvaluator scores losses)."
        )
    if "labels" not in inputs:
        raise DataError(f"{name} needs the field 'labels', but the test batch has {list(inputs)}.")
    return to_numpy(outputs["prediction_scores"]), to_numpy(inputs["labels"])


def class_scores(
    evaluator: DatasetEvaluator, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Scores [rows, classes] and labels [rows], without the rows whose label is negative."""
    scores, labels = scores_and_labels(evaluator, inputs, outputs)
    if scores.ndim < 2 or labels.shape not in (scores.shape[:-1], (*scores.shape[:-1], 1)):
        raise ModelError(
            f"{type(evaluator).__name__} got prediction_scores of shape {scores.shape} and labels of shape "
            f"{labels.shape}. It needs one row of class scores for each label."
        )
    classes, labels = scores.shape[-1], labels.reshape(-1)
    if (bad := labels[(labels >= classes) | (labels % 1 != 0)]).size:
        raise DataError(f"The label {bad[0]} is not one of the model's classes, 0 to {classes - 1}.")
    scored = labels >= 0
    return scores.reshape(-1, classes)[scored], labels[scored].astype(np.int64)


class ClsEvaluator(DatasetEvaluator):
    """`Acc@k` in percent, of `outputs["prediction_scores"]` [..., classes] against `inputs["labels"]` [...].

    Negative labels are not scored. Ties go to the lower class, and a row with a NaN counts as wrong.
    """

    def __init__(self, topk: Iterable[int] = (1, 5)) -> None:
        self.topk = tuple(topk) if isinstance(topk, Iterable) else (topk,)
        if not self.topk or not all(isinstance(k, Integral) and k >= 1 for k in self.topk):
            raise ConfigError(f"ClsEvaluator's topk must list whole numbers of at least 1, not {topk!r}.")
        self.reset()

    def reset(self) -> None:
        # One entry for each batch. Subclasses written for the original LiBai read and extend this list.
        self._predictions: list[Any] = []

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        scores, labels = class_scores(self, inputs, outputs)
        classes, labels = scores.shape[1], labels[:, None]
        own = np.take_along_axis(scores, labels, axis=1)
        ahead = ((scores > own) | ((scores == own) & (np.arange(classes) < labels))).sum(axis=1)
        ahead = ahead[~np.isnan(scores).any(axis=1)]
        hits = [int((ahead < k).sum()) for k in self.topk]
        self._predictions.append({"num_correct_topk": hits, "num_samples": len(labels)})

    def evaluate(self) -> dict[str, float]:
        batches = [
            each for each in self._predictions if isinstance(each, dict) and "num_correct_topk" in each
        ]
        if not (scored := sum(int(batch["num_samples"]) for batch in batches)):
            return {}
        return {
            f"Acc@{k}": 100 * sum(int(batch["num_correct_topk"][place]) for batch in batches) / scored
            for place, k in enumerate(self.topk)
        }
