"""A class keeps its number from the model to every data set, and odd labels are pointed out."""

import logging
import shutil

import numpy as np
import pytest

from libai.config import LazyCall, LazyConfig
from libai.data import build_image_test_loader, build_image_train_loader
from libai.data.classes import match_classes
from libai.data.datasets import ImageFolderDataset, LabelledTextDataset, read_label_names
from libai.data.odd_labels import odd_labels
from libai.engine import DefaultTrainer
from libai.engine.main import evaluate
from libai.errors import DataError
from libai.evaluation import ClsEvaluator
from libai.runtime import flow, nn
from libai.tokenizer import ByteTokenizer
from tests.data.image_samples import write_tree
from tests.logs import logged
from tests.runs import GPT_SGD, column, metrics

COLOURS = ["blue", "lime", "red"]


class ByColour(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(3, classes)

    def forward(self, images, labels):
        scores = self.head(images.mean(dim=(2, 3)))
        loss = {"loss": nn.functional.cross_entropy(scores, labels)}
        return loss if self.training else {"prediction_scores": scores}


def config(root, run, *options, names=None, test_names=None):
    """Three colours, learnt in a few steps. The test folder has only red, which alone would be class 0."""
    if not (root / "train").exists():
        write_tree(root / "train")
        write_tree(root / "test", ["red"])
    (root / run).mkdir(exist_ok=True)
    cfg = LazyConfig.load(GPT_SGD)
    images = lambda split, names: LazyCall(ImageFolderDataset)(
        root=str(root / split), label_names=names, transform=lambda image: image.resize((2, 2))
    )
    cfg.model = LazyCall(ByColour)()
    cfg.dataloader.train = LazyCall(build_image_train_loader)(dataset=[images("train", names)], num_workers=0)
    cfg.dataloader.test = [
        LazyCall(build_image_test_loader)(dataset=images("test", test_names), num_workers=0)
    ]
    cfg.train.evaluation.update(
        evaluator=ClsEvaluator([1]), enabled=True, eval_metric="Acc@1", eval_mode="max"
    )
    usual = "graph.enabled=False", "optim.lr=3.0", "train.train_iter=8", "train.checkpointer.period=4"
    return LazyConfig.apply_overrides(cfg, [f"train.output_dir={root / run}", *usual, *options])


def test_test_sets_checkpoints_and_resumed_runs_follow_the_names(tmp_path):
    DefaultTrainer(config(tmp_path, "whole")).train()
    assert column(tmp_path / "whole", "Acc@1")[-1] == 100

    weights = f"train.load_weight={tmp_path / 'whole' / 'model_final'}"
    evaluate(config(tmp_path, "scored", weights, test_names=["red", "blue"]), False, DefaultTrainer)
    assert metrics(tmp_path / "scored", "eval_metrics.json") == [{"Acc@1": 100}]

    shutil.copytree(tmp_path / "whole" / "model_0000003", tmp_path / "resumed" / "model_0000003")
    DefaultTrainer(config(tmp_path, "resumed", "+train.resume=True", names=COLOURS[::-1])).train()
    assert column(tmp_path / "resumed") == column(tmp_path / "whole")[4:]

    # A head that is left out takes its classes with it.
    allowed = "train.checkpointer.allow_missing=[head.*]"
    cfg = config(tmp_path, "new", weights, allowed, "model.classes=2")
    cfg.dataloader.train.dataset[0].root = str(tmp_path / "test")
    assert DefaultTrainer(cfg).model.label_names == ["red"]


def matched(folder, known, train, *tests):
    def dataset(names):
        (path := folder / "rows.csv").write_text("text,label\n" + "".join(f"x,{name}\n" for name in names))
        return LabelledTextDataset(path, ByteTokenizer(), label_names=names)

    model, sets = nn.Linear(1, 1), [train and dataset(train), *map(dataset, tests)]
    model.label_names = known
    with logged(logging.WARNING) as warnings:
        match_classes(model, sets[0], sets[1:])
    return model.label_names, [each.labels.tolist() for each in sets if each], " ".join(warnings)


@pytest.mark.parametrize(
    "known, train, tests, names, labels, warning",
    [
        (["POS", "NEG"], ["neg", "pos"], [["pos"]], ["pos", "neg"], [[1, 0], [0]], ""),
        (["c", "b", "a"], ["a", "c"], [["b"]], ["c", "b", "a"], [[2, 0], [1]], ""),
        (["LABEL_0", "LABEL_1"], ["b", "a"], [["a", "b"]], ["b", "a"], [[0, 1], [1, 0]], ""),
        (["x", "y"], ["0", "1"], [], ["0", "1"], [[0, 1]], "'0' for 'x', '1' for 'y'"),
        (["a", "b", "c"], ["new", "a", "c"], [], ["a", "new", "c"], [[1, 0, 2]], "'new' for 'b'"),
        (["b", "a"], None, [["a", "b"]], ["b", "a"], [[1, 0]], ""),
        (["x", "y"], None, [["0", "1"]], ["x", "y"], [[0, 1]], "paired in this order"),
    ],
)
def test_how_names_are_matched(tmp_path, known, train, tests, names, labels, warning):
    *found, warnings = matched(tmp_path, known, train, *tests)
    assert found == [names, labels] and warning in warnings and bool(warning) == bool(warnings)


def test_what_cannot_be_matched_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"rows.csv has the classes \['cat', 'wolf'\].* without 'wolf'"):
        matched(tmp_path, None, ["cat", "dog"], ["cat", "wolf"])

    class Own(flow.utils.data.Dataset):
        label_names = ["a", "b"]

    model = nn.Sequential(nn.Linear(1, 2))
    model[0].label_names = ["b", "a"]
    with pytest.raises(DataError, match="Own has the classes .* numbers differ"):
        match_classes(model, Own(), [])


@pytest.mark.parametrize(
    "counts, suspect, why",
    [
        ({"0": 19, "1": 19, "2": 19, "-1": 3}, "-1", "missing label"),
        ({"1": 50, "2": 40, "999": 7}, "999", "missing label"),
        ({"yes": 50, "no": 40, "Unknown": 4}, "Unknown", "missing label"),
        ({"yes": 50, "no": 40, "--": 4}, "--", "missing label"),
        ({"positive": 50, "negative": 40, "postive": 3}, "postive", "slip for 'positive'"),
        ({"positive": 50, "negative": 40, "neg": 3}, "neg", "slip for 'negative'"),
        ({"cat": 50, "dog": 40, "dgo": 3}, "dgo", "slip for 'dog'"),
        ({"0": 50, "1": 40, "11": 2}, "11", "far from"),
        ({"-1": 40, "1": 60}, None, ""),
        ({"-1": 30, "0": 40, "1": 30}, None, ""),
        ({"ham": 900, "spam": 20}, None, ""),
        ({"class_12": 90, "class_13": 3}, None, ""),
        ({str(number): 2 + 30 * (number < 99) for number in range(100)}, None, ""),
    ],
)
def test_odd_labels(counts, suspect, why):
    found = odd_labels(counts)
    assert [label for label, _ in found] == [suspect] * bool(suspect) and all(
        why in text for _, text in found
    )


def test_the_warning_names_the_row_for_classes_and_for_scores(tmp_path):
    values = np.arange(60) % 3
    values[[5, 30]] = -1
    (path := tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"x,{value}\n" for value in values))
    with logged(logging.WARNING) as lines:
        LabelledTextDataset(path, ByteTokenizer(), label_names=read_label_names(path))
        LabelledTextDataset(path, ByteTokenizer(), regression=True)
    assert len(lines) == 2 and all("line 7: the label '-1'" in line for line in lines)
