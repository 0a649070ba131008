import math

import numpy as np
import pytest

from libai.errors import ConfigError, DataError, ModelError
from libai.evaluation.base import DatasetEvaluators
from libai.evaluation.cls_evaluator import ClsEvaluator
from libai.evaluation.ppl_evaluator import PPLEvaluator
from libai.evaluation.utils import flatten_results_dict, print_csv_format
from libai.runtime import flow
from tests.logs import logged


class Weighted(dict):
    def __init__(self, weights, **outputs):
        super().__init__(outputs)
        self.weights = weights


def classify(evaluator, scores, labels):
    evaluator.process({"labels": flow.tensor(labels)}, {"prediction_scores": flow.tensor(scores)})


@pytest.mark.parametrize("batch", [1, 12, 37])
def test_accuracy_is_exact_at_any_batch_size(batch):
    rng = np.random.default_rng(0)
    scores, labels = rng.integers(4, size=(37, 4)).astype("float32"), rng.integers(4, size=37)
    evaluator = ClsEvaluator(topk=(1, 2, 5))
    classify(evaluator, scores, labels)
    evaluator.reset()
    for start in range(0, 37, batch):
        classify(evaluator, scores[start : start + batch], labels[start : start + batch])
    hits = np.argsort(-scores, axis=1, kind="stable") == labels[:, None]
    assert evaluator.evaluate() == {f"Acc@{k}": 100 * hits[:, :k].sum() / 37 for k in (1, 2, 5)}


def test_nan_is_wrong_and_negative_labels_are_not_scored():
    evaluator = ClsEvaluator(topk=[1])
    classify(evaluator, [[[math.nan, math.nan], [0.0, 1.0], [0.0, 1.0]]], [[0, 1, -100]])
    assert evaluator.evaluate() == {"Acc@1": 50}


def test_perplexity_weighs_tokens_or_else_rows():
    evaluator = PPLEvaluator()
    for rows, tokens, lm, sop in (3, 2, 1.0, 0.5), (1, 20, 4.0, 1.5), (4, 0, math.nan, 1.0):
        outputs = Weighted({"lm_loss": tokens}, lm_loss=flow.tensor(lm), sop_loss=flow.tensor(sop))
        outputs.update(row_loss=flow.ones(rows, 2), accuracy=flow.tensor(1.0))
        evaluator.process({"input_ids": flow.ones(rows, 5)}, outputs)
    assert evaluator.evaluate() == pytest.approx(
        {"lm_loss": 82 / 22, "lm_loss_PPL": np.exp(82 / 22), "sop_loss": 7 / 8, "sop_loss_PPL": np.exp(7 / 8)}
    )
    evaluator.reset()
    evaluator.process({}, {"loss": flow.tensor(1000.0)})
    assert evaluator.evaluate() == {"loss": 1000, "loss_PPL": math.inf}


def test_several_evaluators_merge_and_refuse_a_clash():
    both = DatasetEvaluators([ClsEvaluator([1]), PPLEvaluator()])
    assert both.evaluate() == {}  # as on every rank but 0
    batch = {"labels": flow.tensor([1])}, {"prediction_scores": flow.tensor([[0.0, 1.0]]), "loss": 0.0}
    both.process(*batch)
    assert both.evaluate() == {"Acc@1": 100, "loss": 0, "loss_PPL": 1}
    twice = DatasetEvaluators([PPLEvaluator(), PPLEvaluator()])
    twice.process(*batch)
    with pytest.raises(ConfigError, match="loss_PPL"):
        twice.evaluate()


def test_mistakes_are_named():
    with pytest.raises(ModelError, match="prediction_scores.*lm_loss.*PPLEvaluator"):
        ClsEvaluator().process({"labels": flow.tensor([0])}, {"lm_loss": flow.tensor(1.0)})
    with pytest.raises(DataError, match="'labels'.*'target'"):
        ClsEvaluator().process({"target": flow.tensor([0])}, {"prediction_scores": flow.ones(1, 2)})
    with pytest.raises(DataError, match="label 2"):
        classify(ClsEvaluator(), [[0.0, 1.0]], [2])
    with pytest.raises(ModelError, match="shape"):
        classify(ClsEvaluator(), [[0.0, 1.0]], [0, 1])
    with pytest.raises(ConfigError, match="topk"):
        ClsEvaluator(topk=(0,))
    with pytest.raises(ModelError, match="logits"):
        PPLEvaluator().process({}, {"logits": flow.ones(1, 2)})


def test_nested_results():
    results = {"wiki": {"lm": {"PPL": 1.25}}, "empty": None, "Acc@1": np.float32(50)}
    assert flatten_results_dict(results) == {"wiki/lm/PPL": 1.25, "Acc@1": 50}
    with logged() as lines:
        print_csv_format(results)
    assert lines == ["copypaste: wiki/lm/PPL=1.25", "copypaste: Acc@1=50.0"]


def test_a_subclass_of_cls_evaluator_shares_its_list_of_predictions():
    class WithOwnBatches(ClsEvaluator):
        def process(self, inputs, outputs):
            super().process(inputs, outputs)
            self._predictions += [{"num_correct_topk": [3], "num_samples": 3}, "a note of its own"]

    evaluator = WithOwnBatches(topk=(1,))
    evaluator.process({"labels": np.array([0])}, {"prediction_scores": np.array([[0.0, 1.0]])})
    assert evaluator.evaluate() == {"Acc@1": 75}
    evaluator.reset()
    assert evaluator._predictions == []
