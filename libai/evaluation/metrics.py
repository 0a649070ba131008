"""Figures that need all predictions at once, as scikit-learn and SciPy define them."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from libai.errors import ConfigError, DataError, ModelError
from libai.evaluation.base import DatasetEvaluator
from libai.evaluation.cls_evaluator import class_scores, scores_and_labels


class _Predictions(DatasetEvaluator):
    """Keeps a prediction and a label for each row. If a score was NaN, every figure is."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._predictions: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []
        self._classes, self._has_nan = 0, False

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        scores, labels = class_scores(self, inputs, outputs)
        self._classes = scores.shape[1]
        self._keep(scores, scores.argmax(axis=1), labels)

    def _keep(self, scores: np.ndarray, predictions: np.ndarray, labels: np.ndarray) -> None:
        self._has_nan |= bool(np.isnan(scores).any())
        self._predictions.append(predictions.copy())
        self._labels.append(labels.copy())

    def evaluate(self) -> dict[str, float]:
        if not sum(map(len, self._labels)):
            return {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about constant predictions, which the figure itself shows
            figures = self._figures(np.concatenate(self._labels), np.concatenate(self._predictions))
        return {name: math.nan if self._has_nan else float(value) for name, value in figures.items()}

    def _figures(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        raise NotImplementedError


class F1Evaluator(_Predictions):
    """`f1`, `precision` and `recall`, from 0 to 1.

    `average` is "binary" (of class 1), "macro", "micro" or "weighted". By default it is "binary" for a model
    of two classes and "macro" for more.
    """

    def __init__(self, average: str | None = None) -> None:
        if average not in (None, "binary", "macro", "micro", "weighted"):
            raise ConfigError(f"F1Evaluator's average={average!r} must be binary, macro, micro or weighted.")
        self.average = average
        super().__init__()

    def _figures(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import precision_recall_fscore_support

        if self.average == "binary" and self._classes > 2:
            raise ConfigError(
                f"F1Evaluator's average='binary' does not fit {self._classes} classes. Use macro."
            )
        average = self.average or ("macro" if self._classes > 2 else "binary")
        precision, recall, f1, _ = precision_recall_fscore_support(
            labels, predictions, average=average, zero_division=0
        )
        return {"f1": f1, "precision": precision, "recall": recall}


class MatthewsEvaluator(_Predictions):
    """`matthews`, the correlation of predicted and true classes, from -1 to 1."""

    def _figures(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import matthews_corrcoef

        return {"matthews": matthews_corrcoef(labels, predictions)}


class RegEvaluator(_Predictions):
    """`pearson`, `spearman` and their mean `corr`, from -1 to 1; NaN if either side is constant.

    The prediction is a row's one score, or among several the place of the highest.
    """

    def process(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        scores, labels = scores_and_labels(self, inputs, outputs)
        if scores.size == labels.size:
            predictions = scores
        elif scores.ndim == 2 and len(scores) == labels.size:
            predictions = scores.argmax(axis=1)
        else:
            raise ModelError(
                f"RegEvaluator got prediction_scores of shape {scores.shape} and labels of shape {labels.shape}. "
                "It needs one score, or one row of class scores, for each label."
            )
        if not np.isfinite(labels).all():
            raise DataError("RegEvaluator got a label that is not a finite number. Mend the test set.")
        self._keep(scores, *(x.reshape(-1).astype(np.float64) for x in (predictions, labels)))

    def _figures(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        from scipy import stats

        pearson = spearman = math.nan
        if len(labels) > 1:
            pearson, spearman = (
                stats.pearsonr(labels, predictions)[0],
                stats.spearmanr(labels, predictions)[0],
            )
        return {"pearson": pearson, "spearman": spearman, "corr": (pearson + spearman) / 2}
