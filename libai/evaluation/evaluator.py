"""The original LiBai's import path for these names."""

from libai.evaluation.base import DatasetEvaluator, DatasetEvaluators
from libai.evaluation.loop import inference_on_dataset

__all__ = ["DatasetEvaluator", "DatasetEvaluators", "inference_on_dataset"]
