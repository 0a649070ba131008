"""The original LiBai's import path for this class."""

from libai.evaluation.metrics import RegEvaluator

__all__ = ["RegEvaluator"]
