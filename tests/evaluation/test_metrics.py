import math

import numpy as np
import pytest

from libai.errors import ConfigError, DataError, ModelError
from libai.evaluation import BLEUEvaluator, F1Evaluator, MatthewsEvaluator, RegEvaluator
from libai.runtime import flow
from libai.tokenizer import ByteTokenizer


def score(evaluator, scores, labels, batch=1000):
    evaluator.reset()
    assert evaluator.evaluate() == {}  # as on every rank but 0
    for start in range(0, len(labels), batch):
        rows = slice(start, start + batch)
        evaluator.process(
            {"labels": flow.tensor(labels[rows])}, {"prediction_scores": flow.tensor(scores[rows])}
        )
    return evaluator.evaluate()


@pytest.mark.parametrize("batch", [7, 872])
def test_the_figures_of_distilberts_model_card(batch):
    tp, fp, fn, tn = 413, 47, 31, 381
    predictions, labels = (np.repeat(x, [tp, fp, fn, tn, 3]) for x in ([1, 1, 0, 0, 1], [1, 0, 1, 0, -100]))
    scores = np.eye(2)[predictions]
    assert score(F1Evaluator(), scores, labels, batch) == pytest.approx(
        {"precision": 0.8978260870, "recall": 0.9301801802, "f1": 2 * tp / (2 * tp + fp + fn)}
    )
    matthews = (tp * tn - fp * fn) / math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    assert score(MatthewsEvaluator(), scores, labels, batch) == pytest.approx({"matthews": matthews})


def test_f1_of_several_classes_is_their_mean():
    scores, labels = np.eye(3)[[0, 0, 1, 1]], [0, 1, 1, 2]
    assert score(F1Evaluator(), scores, labels)["f1"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)
    assert score(F1Evaluator("micro"), scores, labels)["f1"] == 0.5
    with pytest.raises(ConfigError, match="3 classes"):
        score(F1Evaluator("binary"), scores, labels)
    assert math.isnan(score(MatthewsEvaluator(), [[math.nan, 0.0], [0.0, 1.0]], [0, 1])["matthews"])


@pytest.mark.parametrize("batch", [1, 4])
def test_correlations_with_ties_and_negative_labels(batch):
    values, labels = np.array([0.5, 2.0, 1.0, 9.0, -3.0]), np.array([1.0, 1.0, 4.0, 3.0, -2.0])
    pearson, spearman = (
        np.corrcoef(values, labels)[0, 1],
        np.corrcoef([2, 4, 3, 5, 1], [2.5, 2.5, 5, 4, 1])[0, 1],
    )
    expected = {"pearson": pearson, "spearman": spearman, "corr": (pearson + spearman) / 2}
    assert score(RegEvaluator(), values[:, None], labels, batch) == pytest.approx(expected)
    assert score(RegEvaluator(), np.eye(3), [5, 3, 1], batch)["pearson"] == pytest.approx(-1)
    assert math.isnan(score(RegEvaluator(), [[1.0]], [2.0])["corr"])


def bleu(candidates, references, batch=2, **options):
    pytest.importorskip("sacrebleu")
    evaluator = BLEUEvaluator(**options)
    for start in range(0, len(references), batch):
        rows = slice(start, start + batch)
        evaluator.process({"reference": references[rows]}, {"candidate": candidates[rows]})
    return evaluator.evaluate()["bleu_score"]


@pytest.mark.parametrize("batch", [1, 2])
def test_bleu_is_that_of_the_corpus(batch):
    # Of 1- to 4-grams, 8/9, 6/7, 4/5 and 2/3 match, and the candidates have 9 of 11 words.
    expected = 100 * math.exp(1 - 11 / 9) * (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25
    candidates, references = ["a b c d x", "f g h i"], ["a b c d e", "f g h i j k"]
    assert bleu(candidates, references, batch) == pytest.approx(expected)
    ids = flow.tensor([[1, 2, 3, 4, 0], [6, 7, 8, 9, -100]]), [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
    assert bleu(*ids, batch) == pytest.approx(expected)
    tokenizer = ByteTokenizer(eos_token="<eos>")
    generated = [tokenizer.encode(f"{text}<eos> more") for text in candidates]
    assert bleu(generated, references, batch, tokenizer=tokenizer) == pytest.approx(expected)
    assert bleu(candidates, [["z", "a b c d x"], "F G H I"], batch, lowercase=True) == pytest.approx(100)


def test_bleu_names_mistakes():
    with pytest.raises(ConfigError, match="tokenizer"):
        bleu([[1, 2]], ["a b"])
    with pytest.raises(ModelError, match="1 candidates for 2"):
        bleu(["a"], ["a", "b"])
    with pytest.raises(DataError, match="integer ids"):
        bleu(flow.ones(1, 2), [[1, 1]])
    with pytest.raises(ConfigError, match="lower_case"):
        bleu(["a"], ["a"], lower_case=True)
