"""A rank's script: score 13 rows, then 1, under each layout of argv, and compare with sums made row by row."""

import json
import sys

import numpy as np
import pytest
from omegaconf import DictConfig

from libai.config import LazyCall
from libai.data import Instance, build_nlp_test_loader
from libai.engine import DefaultTrainer
from libai.evaluation import (
    ClsEvaluator,
    DatasetEvaluator,
    F1Evaluator,
    PPLEvaluator,
    RegEvaluator,
    inference_on_dataset,
)
from libai.models import GPTForPreTraining, build_model
from libai.models.utils import GraphBase
from libai.runtime import flow
from libai.utils import distributed as dist
from tests.layers.numpy_layers import placed, token_losses
from tests.tiny.classifier import Classifier, Points
from tests.tiny.data import Tokens

SIZES = dict(
    hidden_layers=4,
    vocab_size=65,
    hidden_size=8,
    ffn_hidden_size=8,
    num_attention_heads=2,
    initializer_range=0.5,
)
graphs = []


class Named(Points):
    def __getitem__(self, index):
        return Instance(name=f"row {index}", **super().__getitem__(index).get_fields())


class Pairs(DatasetEvaluator):
    def reset(self):
        self.labels = {}

    def process(self, inputs, outputs):
        self.labels.update(zip(inputs["name"], inputs["labels"].tolist(), strict=True))

    def evaluate(self):
        return self.labels


class Splitting(flow.nn.Module):
    """Splits its rows among the data ranks itself, and returns rows, a mean and a sum."""

    def forward(self, x, labels):
        x = x.to_global(sbp=dist.get_hidden_sbp())
        return {"x": x, "mean": x.mean(), "sum": x.sum()}


class Totals(DatasetEvaluator):
    def reset(self):
        self.totals = np.zeros(3)

    def process(self, inputs, outputs):
        self.totals += (
            outputs["x"].sum().item(),
            outputs["mean"].item() * inputs["x"].numel(),
            outputs["sum"].item(),
        )

    def evaluate(self):
        return dict(enumerate(self.totals))


def score(model, dataset, evaluators):
    loader, batch = build_nlp_test_loader(dataset, 4, num_workers=0), 4 * dist.get_data_parallel_size()
    return inference_on_dataset(model, loader, batch, 1e5, DefaultTrainer.get_batch, "cuda", evaluators)


for layout, owners in map(json.loads, sys.argv[1:]):
    dist.setup_dist_util(dict(layout, pipeline_num_layers=4), stage_owners=owners)
    flow.manual_seed(0)
    gpt, classifier = GPTForPreTraining(DictConfig(SIZES)), build_model(LazyCall(Classifier)()).eval()
    graphs += [GraphBase(gpt, is_train=False), GraphBase(classifier, is_train=False)]
    for size in 13, 1:
        ids, labels = map(np.stack, zip(*map(Tokens().row, range(size)), strict=True))
        logits = dist.tton(gpt(placed(ids))["prediction_scores"]).astype(np.float64)
        perplexity = np.exp(token_losses(logits, labels).sum() / (labels >= 0).sum())
        points = Points(size)
        y = placed(points.y).to_global(placement=dist.get_layer_placement(-1))
        scores = dist.tton(classifier(placed(points.x), y)["prediction_scores"]).astype(np.float64)
        assert list(score(Splitting(), points, Totals()).values()) == pytest.approx(
            [points.x.sum()] * 3, abs=1e-5
        )
        for language_model, classifying in (gpt, classifier), graphs[-2:]:
            assert score(language_model, Tokens(size), PPLEvaluator())["lm_loss_PPL"] == pytest.approx(
                perplexity, rel=1e-5
            )
            results = score(classifying, points, [ClsEvaluator(topk=(1,)), PPLEvaluator()])
            assert results["Acc@1"] == pytest.approx(100 * (scores.argmax(1) == points.y).mean())
            assert results["loss"] == pytest.approx(token_losses(scores, points.y).mean(), rel=1e-5)
    points = Points(13)
    y = placed(points.y).to_global(placement=dist.get_layer_placement(-1))
    predicted = dist.tton(classifier(placed(points.x), y)["prediction_scores"]).argmax(1)
    results = score(classifier, points, [F1Evaluator("micro"), RegEvaluator()])
    assert results["f1"] == pytest.approx((predicted == points.y).mean())
    assert results["pearson"] == pytest.approx(np.corrcoef(predicted, points.y)[0, 1])
    pairs = score(classifier, Named(7), Pairs())
    assert pairs == {f"row {index}": int(label) for index, label in enumerate(Named(7).y)}
dist.synchronize()
