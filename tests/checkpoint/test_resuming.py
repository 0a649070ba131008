"""The real trainer, stopped and resumed."""

import json
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from libai.checkpoint import Checkpointer
from libai.config import LazyConfig
from libai.models import build_model
from tests.checkpoint import kills
from tests.checkpoint.states import data_files, folders, truncate
from tests.ranks import run_ranks
from tests.runs import GPT, column

# An epoch is 4 updates and the warm-up 6, so 4 is on an epoch's boundary, 6 within one, and 8 after warm-up.
RUN = [
    "dropout.p=0.1",
    "train.warmup_ratio=0.5",
    "train.num_accumulation_steps=2",
    "train.checkpointer.period=2",
]
EAGER = "graph.enabled=False"
BEST = [
    "train.evaluation.enabled=True",
    "train.evaluation.eval_period=4",
    "train.evaluation.eval_metric=score",
]
BEST += ["train.evaluation.eval_mode=max", "train.checkpointer.max_to_keep=1"]
KEEP = ["train.checkpointer.max_to_keep=2", "train.checkpointer.background=True"]
LAYOUTS = dict(
    tensor=(2, "train.dist.tensor_parallel_size=2"),
    pipeline=(2, "train.dist.pipeline_parallel_size=2", "train.dist.pipeline_num_layers=4", EAGER),
    zero=(2, "train.zero_optimization.enabled=True", "train.zero_optimization.stage=3", EAGER),
    dualpipev=(
        2,
        "train.dist={pipeline_parallel_size:2,pipeline_schedule:dualpipev}",
        "graph.required=False",
        "train.num_accumulation_steps=4",
    ),
    four=(4, EAGER),
)


def leg(folder, *options, **more):
    return dict(folder=str(folder), config=str(GPT), options=[*RUN, *options], **more)


def run_legs(root, ranks, legs, timeout=900, **launch):
    (root / "legs.json").write_text(json.dumps(legs))
    return run_ranks(
        ranks, Path(__file__).with_name("on_trainer.py"), root / "legs.json", timeout=timeout, **launch
    )


def rewound(source, target, updates):
    """A copy of a finished run, without the checkpoints that came after `updates`. Its later rows stay."""
    shutil.copytree(source, target)
    for name in folders(target):
        if name > f"model_{updates - 1:07d}":
            shutil.rmtree(target / name)
    (target / "last_checkpoint").write_text(f"model_{updates - 1:07d}")
    return target


def log_of(folder):
    return (folder / "log.txt").read_text()


def extra_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["extra"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """First legs in one process, and what resumes from them in another."""
    (root := tmp_path_factory.mktemp("runs") / "输出 #1 lr=0.1").mkdir()  # a path is never read as a URL
    first = [leg(root / "graph"), leg(root / "eager", EAGER)]
    first += [
        leg(root / "best", EAGER, *BEST, scores=[0.9], stop_at=7),
        leg(root / "keep", EAGER, *KEEP, stop_at=5),
    ]
    run_legs(root, 1, first)

    second = [leg(rewound(root / "graph", root / f"graph{n}", n), "--resume") for n in (4, 8)]
    second += [leg(rewound(root / "eager", root / f"eager{n}", n), "--resume", EAGER) for n in (4, 6, 8)]
    second += [leg(rewound(root / "graph", root / "to_eager", 6), "--resume", EAGER)]
    truncate(data_files(rewound(root / "eager", root / "cut", 10) / "model_0000009")[0])
    second += [leg(root / "cut", "--resume", EAGER)]
    (root / "weights").mkdir()
    (root / "weights/log.txt").write_text("an earlier start that saved nothing\n")
    weights = f"train.load_weight={root}/eager/model_final"
    second += [leg(root / "weights", "--resume", EAGER, weights, "optim.lr=0", "train.train_iter=1")]
    second += [leg(root / "best", "--resume", EAGER, *BEST, scores=[0.5, 0.6])]
    second += [leg(root / "keep", "--resume", EAGER, *KEEP, stop_at=stop) for stop in (9, None)]
    second += [leg(root / "keep", EAGER, *KEEP, "train.train_iter=3")]
    run_legs(root, 1, second)
    return root


@pytest.mark.parametrize(
    "mode, updates", [("graph", 4), ("graph", 8), ("eager", 4), ("eager", 6), ("eager", 8)]
)
def test_losses_rates_and_state_are_identical_after_a_resume(runs, mode, updates):
    assert f"Training from iteration {updates} " in log_of(runs / f"{mode}{updates}")
    assert kills.outcome(runs / f"{mode}{updates}") == kills.outcome(runs / mode)
    assert column(runs / f"{mode}{updates}", "iteration") == list(range(12))


def test_a_graphs_checkpoint_resumes_in_eager(runs):
    assert "Training from iteration 6 " in log_of(runs / "to_eager")
    np.testing.assert_allclose(column(runs / "to_eager"), column(runs / "graph"), atol=1e-5)


def test_a_truncated_shard_is_named_and_the_checkpoint_before_it_is_used(runs):
    log = log_of(runs / "cut")
    assert f"damaged checkpoint: {runs}/cut/model_0000009/rank00000-" in log and "from iteration 8 " in log
    assert kills.outcome(runs / "cut") == kills.outcome(runs / "eager")


def test_resume_in_a_folder_without_checkpoints_starts_from_the_named_weights(runs):
    assert f"starting afresh from the weights of {runs}/eager/model_final" in log_of(runs / "weights")
    found, expected = (
        {key: sums for key, sums in kills.outcome(runs / name)[1].items() if key.startswith("model/")}
        for name in ("weights", "eager")
    )
    assert found == expected and column(runs / "weights", "iteration") == [0]


def test_retention_survives_restarts_and_a_fresh_run_in_the_same_folder(runs):
    (earlier,) = (runs / "keep/previous").iterdir()
    assert folders(earlier) == ["model_0000009", "model_0000011", "model_final"]
    assert kills.outcome(earlier) == kills.outcome(runs / "eager")
    assert folders(runs / "keep") == ["model_0000001", "model_final", "previous"]
    assert extra_of(runs / "keep" / kills.last_checkpoint(runs / "keep")) == {"iteration": 2}


def test_the_best_model_survives_retention_and_a_restart(runs):
    assert folders(runs / "best") == ["model_0000011", "model_best", "model_final"]
    assert column(runs / "best", "score") == [0.9, 0.5, 0.6]
    assert extra_of(runs / "best/model_best") == {"iteration": 3}
    assert "Training from iteration 6 " in log_of(runs / "best")


@pytest.fixture(scope="module")
def terminated(tmp_path_factory):
    """A graph run on two data ranks that got SIGTERM, with no periodic save due for a long time."""
    folder = tmp_path_factory.mktemp("terminated") / "run"
    options = [*RUN, "train.checkpointer.period=1000", "train.train_iter=1000", "train.warmup_ratio=0.01"]
    process = kills.start(folder, options, 2)
    try:
        deadline = time.monotonic() + 600
        while not (folder / "metrics.json").exists() or (folder / "metrics.json").read_text().count("\n") < 3:
            assert process.poll() is None and time.monotonic() < deadline, kills.output_of(folder)
            time.sleep(0.01)
        process.terminate()
        assert process.wait(300) == 128 + signal.SIGTERM, kills.output_of(folder)
    finally:
        kills.kill(process)
    return folder, options


def test_sigterm_saves_and_every_layout_goes_on_from_there(terminated):
    source, options = terminated
    root, done = source.parent, len(column(source))
    assert folders(source) == [f"model_{done - 1:07d}"] and "No checkpoint in" in log_of(source)

    layouts = dict(LAYOUTS, same=(2,), one=(1, EAGER))
    for ranks in 1, 2, 4:
        legs = [leg(root / "unbroken", *options, stop_at=done + 6)] if ranks == 2 else []
        for name, (size, *layout) in layouts.items():
            if size == ranks:
                folder = shutil.copytree(source, root / name)
                legs.append(leg(folder, *options, "--resume", *layout, stop_at=done + 6, seen=done))
        run_legs(root, ranks, legs)

    expected = column(root / "unbroken")
    assert len(expected) == done + 6 and column(root / "same") == expected
    for name in layouts:
        assert f"Training from iteration {done} " in log_of(root / name)
        np.testing.assert_allclose(column(root / name), expected, atol=2e-5, err_msg=name)


def test_sigkill_at_random_moments(runs, tmp_path):
    folder, options, rng = tmp_path / "run", [*RUN, *kills.SAVE_EVERY_UPDATE, EAGER], random.Random(0)
    for _ in range(2):
        process = kills.start(folder, options, 1)
        kills.wait_for_saves(process, folder, 2)
        time.sleep(rng.uniform(0, 0.1))
        assert kills.kill(process), kills.output_of(folder)
    assert kills.start(folder, options, 1).wait(600) == 0, kills.output_of(folder)
    assert kills.outcome(folder) == kills.outcome(runs / "eager")
    assert folders(folder) == ["model_0000010", "model_0000011", "model_final"]


def test_a_background_save_that_fails_on_one_rank_stops_the_run(tmp_path):
    options = EAGER, "train.checkpointer.background=True", "train.checkpointer.period=4"
    result = run_legs(
        tmp_path,
        2,
        [leg(tmp_path / "run", *options, "train.dist.tensor_parallel_size=2", no_room_on=1)],
        check=False,
        timeout=120,
    )
    assert result.returncode == 1 and result.stdout.count("File too large") == 1, result.stdout
    assert f"Cannot write {tmp_path}/run/model_0000003/rank00001-" in result.stdout
    assert kills.last_checkpoint(tmp_path / "run") is None


def test_a_folder_that_turns_read_only_stops_the_run_and_keeps_its_checkpoint(tmp_path):
    with tempfile.TemporaryDirectory() as name:  # pytest's folders are closed to other users
        folder = Path(name)
        result = run_legs(tmp_path, 2, [leg(folder, EAGER, read_only_at=2)], check=False)
        folder.chmod(0o755)
        assert result.returncode == 1 and result.stdout.count("Permission denied") == 1, result.stdout
        assert f"Cannot write {folder}/model_0000003/" in result.stdout
        assert folders(folder) == ["model_0000001"] == [kills.last_checkpoint(folder)]
        model = build_model(LazyConfig.load(str(GPT)).model)
        assert Checkpointer(model, folder).resume_or_load("")["iter"] == 2
