"""Runs that heal, and that save by the clock."""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests.checkpoint.kills import outcome
from tests.checkpoint.states import folders
from tests.launch.watching import Background, free_port
from tests.ranks import launch_command
from tests.runs import GPT, column, train

TROUBLED = Path(__file__).with_name("troubled_run.py")
RUN = ["dropout.p=0.1", "train.checkpointer.period=2", "train.train_iter=6", "graph.enabled=False"]
RUN += ["model.cfg.hidden_layers=1"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"), *RUN, ranks=2)
    return folder


def troubled(folder, trouble, restarts, *options, ranks=2, **env):
    env |= dict(TROUBLE=trouble, LIBAI_MAX_RESTARTS=restarts)
    return train(folder, *RUN, *options, ranks=ranks, script=TROUBLED, env=env, check=False)


def test_a_killed_and_crashed_run_ends_as_an_unbroken_one_and_never_resumes_an_earlier_run(
    unbroken, tmp_path
):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    result = troubled(folder, "0:1:kill 3:0:crash", 2)
    assert result.returncode == 0 and "restart 2 of 2" in result.stdout, result.stdout
    starts = [result.stdout.count(f"Training from iteration {n} ") for n in (0, 2, 6)]
    assert starts == [2, 1, 0] and outcome(folder) == outcome(unbroken)


@pytest.mark.full_matrix
def test_a_stalled_run_is_restarted(unbroken, tmp_path):
    result = troubled(tmp_path / "run", "3:1:stall", 1, LIBAI_STALL_TIMEOUT=20)
    assert result.returncode == 0 and "Rank 0 waits for rank 1" in result.stdout, result.stdout
    assert outcome(tmp_path / "run") == outcome(unbroken)


@pytest.mark.parametrize(
    "trouble, option, restarts, code, text",
    [
        ("1:0:mistake", "optim.lr=0.1", 0, 1, "ZeroDivisionError"),
        pytest.param("", "optim.lr=1e30", 0, 1, "TrainingError", marks=pytest.mark.full_matrix),
        pytest.param("1:0:kill 3:0:kill", "optim.lr=0.1", 1, 137, "Giving up", marks=pytest.mark.full_matrix),
    ],
)
def test_what_is_not_tried_again(tmp_path, trouble, option, restarts, code, text):
    result = troubled(tmp_path / "run", trouble, 1, option, ranks=1)
    assert result.returncode == code and text in result.stdout, result.stdout
    assert result.stdout.count("Starting the ranks again") == restarts


@pytest.mark.parametrize(
    "trouble",
    [
        "3:0:lose_host",
        *(pytest.param(f"3:1:{kind}", marks=pytest.mark.full_matrix) for kind in ("kill", "lose_host")),
    ],
)
def test_two_hosts_heal_also_when_one_comes_back_knowing_nothing(unbroken, tmp_path, trouble):
    folder, env = tmp_path / "run", dict(NODE=2, PORT=free_port(), LIBAI_MAX_RESTARTS=1, TROUBLE=trouble)
    command = launch_command(1, TROUBLED, "--config-file", GPT, f"train.output_dir={folder}", *RUN)
    with contextlib.ExitStack() as stack:
        start = lambda host: stack.enter_context(Background(command, env | {"NODE_RANK": host}))
        runs = [start(0), start(1)]
        if "lose_host" in trouble:
            host = int(trouble.split(":")[1])
            assert runs[host].finish() == -9, runs[host].output
            runs[host] = start(host)
        for run in runs:
            assert run.finish() == 0, run.output
        assert "Training from iteration 2 " in runs[0].output
    assert outcome(folder) == outcome(unbroken)


def test_saving_and_stopping_by_the_clock(tmp_path):
    by_clock = *RUN, "train.checkpointer.period=0", "train.checkpointer.period_minutes=1e-9"
    stopped = train(tmp_path, *by_clock, "train.time_limit_minutes=1e-3", check=False)
    assert stopped.returncode == 143 and "before train.time_limit_minutes" in stopped.stdout
    assert folders(tmp_path) == ["model_0000000"]
    train(tmp_path, *by_clock, "train.time_limit_minutes=60", "--resume")
    assert folders(tmp_path) == [*(f"model_000000{n}" for n in range(5)), "model_final"]
    assert column(tmp_path, "iteration") == list(range(6))
