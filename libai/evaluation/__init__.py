"""Evaluators, and the loop that shows them every sample exactly once."""

from libai.evaluation.base import DatasetEvaluator, DatasetEvaluators
from libai.evaluation.bleu_evaluator import BLEUEvaluator
from libai.evaluation.cls_evaluator import ClsEvaluator
from libai.evaluation.loop import inference_on_dataset
from libai.evaluation.metrics import F1Evaluator, MatthewsEvaluator, RegEvaluator
from libai.evaluation.ppl_evaluator import PPLEvaluator
from libai.evaluation.utils import flatten_results_dict, print_csv_format

__all__ = [
    "BLEUEvaluator",
    "ClsEvaluator",
    "DatasetEvaluator",
    "DatasetEvaluators",
    "F1Evaluator",
    "MatthewsEvaluator",
    "PPLEvaluator",
    "RegEvaluator",
    "flatten_results_dict",
    "inference_on_dataset",
    "print_csv_format",
]
