"""Each switch that works on one rank has its effect on a real run."""

import json
import math

import numpy as np
import pytest

from libai.engine import DefaultTrainer
from libai.errors import CheckpointError
from libai.models.utils import GraphBase
from libai.utils import distributed as dist
from tests.logs import logged
from tests.runs import column, metrics
from tests.switches.watching import config, watch

MODES = pytest.mark.parametrize("graph", [True, False], ids=["graph", "eager"])
EVALUATE = "train.evaluation={enabled:True,eval_iter:1}"


def rows_per_forward(events, training=True):
    return [event["shard"][0] for event in events if event["kind"] == "F" and event["training"] == training]


def iterations_with(folder, key):
    return [row["iteration"] for row in metrics(folder) if key in row]


def weights_of(model):
    return np.concatenate([dist.tton(parameter).ravel() for parameter in model.parameters()])


@MODES
def test_the_mode_and_accumulation(tmp_path, graph):
    _, events = watch(tmp_path, f"graph.enabled={graph}", "train.num_accumulation_steps=4", EVALUATE)
    assert {(event["training"], event["lazy"]) for event in events} == {(True, graph), (False, graph)}
    if not graph:
        assert rows_per_forward(events) == [2, 2, 2, 2]
    else:  # The model is traced with one micro-batch.
        assert set(rows_per_forward(events)) == {2}


@MODES
def test_recomputation_does_a_blocks_forward_work_again(tmp_path, graph):
    def operations(enabled):
        folder = tmp_path / str(enabled)
        watch(folder, f"graph.enabled={graph}", f"train.activation_checkpoint.enabled={enabled}")
        (row,) = metrics(folder)
        return round(row["gflops"] * row["time"] * 1e9)

    # All matmuls of the block on 64 tokens, except the last, whose result no gradient needs.
    assert operations(True) - operations(False) >= 2 * 64 * 32 * (4 * 32 + 64)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        (["train.train_micro_batch_size=4"], [4, 4]),
        (["train.global_batch_size=6"], [6]),
        (["train.train_micro_batch_size=5", "train.shrink_micro_batch=True"], [4, 4]),
    ],
)
def test_batch_sizes(tmp_path, options, rows):
    assert rows_per_forward(watch(tmp_path, *options)[1]) == rows


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_clipping_limits_the_step_in_the_chosen_norm(tmp_path, order):
    cfg = config(tmp_path, "train.scheduler=null")
    cfg.optim = dict(_target_="oneflow.optim.SGD", params=cfg.optim.params, lr=1.0)
    cfg.optim.params.update(clip_grad_max_norm=0.05, clip_grad_norm_type=float(order))
    trainer = DefaultTrainer(cfg)
    before = weights_of(trainer.model)
    trainer.train()
    assert np.linalg.norm(weights_of(trainer.model) - before, order) == pytest.approx(0.05, rel=1e-2)


def test_the_seed_decides_the_weights_and_the_order_of_samples(tmp_path):
    def start(name, seed):
        trainer = DefaultTrainer(config(tmp_path / name, f"train.seed={seed}"))
        return weights_of(trainer.model), next(iter(trainer.train_loader)).input_ids.tensor.numpy()

    for first, again, other in zip(start("a", 1), start("b", 1), start("c", 2), strict=True):
        assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("option", "updates"), [("train_iter=2", 2), ("train_epoch=1", 4), ("train_samples=17", 3)]
)
def test_the_length(tmp_path, option, updates):
    assert len(rows_per_forward(watch(tmp_path, f"train.{option}")[1])) == updates


@pytest.mark.parametrize(("method", "second_share"), [("linear", 0.6), ("constant", 0.2)])
def test_the_warm_up_and_the_final_rate(tmp_path, method, second_share):
    schedule = f"train.scheduler={{warmup_factor:0.2,warmup_method:{method},alpha:1.0}}"
    watch(tmp_path, "train.train_iter=4", "optim.lr=0.01", "train.warmup_ratio=0.5", schedule)
    assert column(tmp_path, "lr") == pytest.approx([0.002, 0.01 * second_share, 0.01, 0.01])


@pytest.mark.parametrize(
    ("periods", "evaluated", "saved"),
    [
        (["train.evaluation.eval_period=3", "train.checkpointer.period=2"], [2, 4], [1, 3]),
        (
            ["train.evaluation.eval_after_n_epoch=1", "train.checkpointer.save_model_after_n_epoch=1"],
            [3, 4],
            [3],
        ),
        (["train.evaluation.enabled=False", "train.checkpointer={period:1,max_to_keep:2}"], [], [3, 4]),
    ],
)
def test_when_a_run_evaluates_and_saves(tmp_path, periods, evaluated, saved):
    watch(tmp_path, "train.train_iter=5", EVALUATE, *periods)
    assert iterations_with(tmp_path, "eval/lm_loss") == evaluated
    assert sorted(int(path.name[6:]) for path in tmp_path.glob("model_0*")) == saved


def test_the_log_period(tmp_path):
    watch(tmp_path, "train.train_iter=4", "train.log_period=2")
    assert iterations_with(tmp_path, "total_loss") == [1, 3]


def test_how_much_is_evaluated(tmp_path):
    _, events = watch(tmp_path, EVALUATE, "train.test_micro_batch_size=3", "train.evaluation.eval_iter=2")
    assert rows_per_forward(events, training=False) == [3, 3]


@pytest.mark.parametrize("mode", [min, max])
def test_the_metric_and_mode_choose_the_best_checkpoint(tmp_path, mode):
    evaluation = (
        f"train.evaluation={{enabled:True,eval_period:1,eval_metric:lm_loss_PPL,eval_mode:{mode.__name__}}}"
    )
    trainer, _ = watch(tmp_path, "train.train_iter=2", evaluation)
    scores = column(tmp_path, "lm_loss_PPL")
    assert len(set(scores)) == 2
    assert trainer.checkpointer.load(tmp_path / "model_best", [])["iteration"] == scores.index(mode(scores))


def test_where_and_in_what_pieces_checkpoints_are_saved(tmp_path):
    watch(
        tmp_path / "run",
        f"train.checkpointer.save_dir={tmp_path / 'store'}",
        "train.checkpointer.chunk_bytes=512",
    )
    assert not list(tmp_path.glob("run/model_*"))
    manifest = json.loads((tmp_path / "store" / "model_final" / "manifest.json").read_text())
    sizes = [
        4 * math.prod(chunk["shape"]) for entry in manifest["tensors"].values() for chunk in entry["chunks"]
    ]
    assert max(sizes) == 512


def test_a_run_starts_from_named_weights_which_may_lack_what_is_allowed(tmp_path):
    trained, _ = watch(tmp_path / "first")
    deeper = "model.cfg.hidden_layers=2", f"train.load_weight={tmp_path / 'first' / 'model_final'}"
    with pytest.raises(CheckpointError, match=r"layers\.1\."):
        DefaultTrainer(config(tmp_path / "refused", *deeper))
    loaded = DefaultTrainer(
        config(tmp_path / "second", *deeper, "train.checkpointer.allow_missing=['*.layers.1.*']")
    )
    first_blocks = (trainer.model.GPT_model.transformer.layers[0] for trainer in (trained, loaded))
    assert np.array_equal(*map(weights_of, first_blocks))


def test_the_closing_sample_follows_its_settings(tmp_path):
    def sample(name, *options):
        settings = "train.sample={enabled:True,prompt:ab,tokens:12}", "model.cfg.vocab_size=null"
        cfg = config(tmp_path / name, *settings, *options)
        (letters := tmp_path / "letters.txt").write_text("".join(map(chr, range(48, 123))))
        cfg.tokenization = dict(tokenizer=dict(_target_="libai.tokenizer.CharTokenizer", path=str(letters)))
        with logged() as messages:
            DefaultTrainer(cfg).train()
        (text,) = (message.removeprefix("Sample:\n") for message in messages if message.startswith("Sample:"))
        return text

    greedy, hot = sample("greedy", "train.sample.temperature=0"), sample("hot", "train.sample.temperature=50")
    assert greedy != hot and [(text[:2], len(text)) for text in (greedy, hot)] == [("ab", 14)] * 2


class Doubling(GraphBase):
    def build(self, **fields):
        outputs = super().build(**fields)
        return {**outputs, "lm_loss": 2 * outputs["lm_loss"]}


def test_graphs_of_ones_own_and_their_debug_output(tmp_path, capsys):
    watch(tmp_path / "plain", EVALUATE)
    cfg = config(tmp_path / "own", EVALUATE, "graph.enabled=True", "graph.debug=0")
    cfg.graph.train_graph._target_ = cfg.graph.eval_graph._target_ = Doubling
    DefaultTrainer(cfg).train()
    for key in "total_loss", "eval/lm_loss":
        assert column(tmp_path / "own", key)[0] == pytest.approx(
            2 * column(tmp_path / "plain", key)[0], rel=1e-4
        )
    assert "start building graph" in capsys.readouterr().out.lower()
