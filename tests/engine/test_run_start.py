"""A start that does not get as far as an update leaves an earlier run whole, and no start deletes its records."""

import json
import shutil
import subprocess
import sys

import pytest

from libai.checkpoint import Checkpointer, claim
from libai.config import LazyConfig, default_argument_parser
from libai.engine import default_setup
from libai.engine.main import main
from libai.errors import CheckpointError, LibaiError
from libai.runtime import flow, nn
from libai.utils.events import EventStorage, JSONWriter
from libai.utils.logger import setup_logger
from tests.ranks import run_ranks
from tests.runs import GPT, column, metrics, train

SMALL = (
    "graph.enabled=False",
    "model.cfg.hidden_layers=1",
    "train.train_iter=3",
    "train.checkpointer.period=2",
)
LONGER = "train.train_iter=4"


def arguments(folder, *options):
    words = ["--config-file", str(GPT), f"train.output_dir={folder}", *SMALL, *options]
    return default_argument_parser().parse_args(words)


def run(folder, *options):
    main(arguments(folder, *options))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.fixture
def used(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    "options",
    [
        ["--resume", LONGER, "model.cfg.hidden_size=64"],
        ["--resume", LONGER, "train.evaluation={enabled:True,eval_mode:best}"],
        ["--resume", LONGER, "dataloader.train.dataset.vocab_size=500"],
        ["dataloader.train.dataset.vocab_size=500"],
        ["train.load_weight=/no/such/checkpoint"],
        ["--eval-only"],
    ],
    ids=" ".join,
)
def test_a_refused_start_changes_nothing(used, finished, options):
    with pytest.raises(LibaiError):
        run(used, *options)
    assert contents(used) == contents(finished)


def test_on_two_ranks_too_and_then_each_log_is_its_runs_own(used, finished):
    (used / "log.txt.rank1").write_text("earlier\n")
    before = contents(used)
    assert train(used, *SMALL, "dataloader.train.dataset.vocab_size=500", ranks=2, check=False).returncode
    assert contents(used) == before
    train(used, *SMALL, f"train.load_weight={used}/model_final", ranks=2)
    (earlier,) = (used / "previous").iterdir()
    assert contents(earlier) == before
    for log in "log.txt", "log.txt.rank1":
        assert (used / log).read_text().count("Run plan") == 1
    assert LazyConfig.load(used / "config.yaml").train.load_weight == str(earlier / "model_final")


HOLDS_THE_LOCK = """
import fcntl, sys
fcntl.lockf(lock := open(sys.argv[1], "w"), fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""


def test_the_save_dir_of_a_live_run_is_refused_as_an_output_folder(used, finished, monkeypatch):
    monkeypatch.setattr(claim, "GRACE_SECONDS", 0.1)
    command = [sys.executable, "-c", HOLDS_THE_LOCK, used / claim.CLAIM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(CheckpointError, match="Another live run"):
            run(used, f"train.checkpointer.save_dir={used.parent / 'elsewhere'}")
    assert contents(used) == contents(finished)


def test_a_resume_that_finds_no_checkpoint_keeps_the_earlier_records(used, finished):
    run(used, "--resume", "train.train_iter=1", f"train.checkpointer.save_dir={used.parent / 'empty'}")
    (earlier,) = (used / "previous").iterdir()
    assert contents(earlier) == contents(finished) and column(used, "iteration") == [0]
    assert "WARNING: --resume found no checkpoint" in (used / "log.txt").read_text()


def test_rows_past_the_checkpoint_are_kept_beside_the_new_ones(used, finished):
    shutil.rmtree(used / "model_final")
    run(used, "--resume", "optim.lr=0.1")
    assert column(used, "iteration") == [0, 1, 2] and column(used, "lr")[2] != column(finished, "lr")[2]
    assert metrics(used, "metrics.1.json") == metrics(finished)[2:]
    assert (used / "config.1.yaml").read_text() == (finished / "config.yaml").read_text()


def test_a_failed_first_start_does_not_turn_off_the_warning_of_changed_data(tmp_path):
    with pytest.raises(LibaiError):
        run(tmp_path, "--resume", "dataloader.train.dataset._target_=not_there_yet.Tokens")
    run(tmp_path, "--resume")
    run(tmp_path, "--resume", LONGER, "dataloader.train.dataset.first=7")
    assert (tmp_path / "log.txt").read_text().count("The data of train has changed") == 1


def test_nor_does_the_empty_record_that_the_first_release_left_of_one(used):
    record = json.loads((used / "run.json").rename(used / "run.1.json").read_text())
    (used / "run.json").write_text(json.dumps({**record, "data": {}}))
    run(used, "--resume", LONGER, "dataloader.train.dataset.first=7")
    assert "The data of train has changed" in (used / "log.txt").read_text()


def write_a_row(folder):
    with EventStorage() as storage:
        storage.put_scalar("loss", 1.0)
        (writer := JSONWriter(folder / "metrics.json")).write()
        writer.close()


def replace_the_record(folder):
    (folder / "draft").write_text("{}")
    (folder / "draft").replace(folder / "run.json")


@pytest.mark.parametrize(
    "write",
    [
        write_a_row,
        lambda at: Checkpointer(nn.Linear(1, 1), at).save("model_final"),
        lambda at: (at / "metrics.json").write_text("{}"),
        lambda at: LazyConfig.save(LazyConfig.load(GPT), at / "config.yaml"),
        lambda at: flow.save({}, at / "model_final"),
        lambda at: setup_logger(at),
        replace_the_record,
        lambda at: (at / "metrics.json").unlink(),
        lambda at: shutil.rmtree(at / "model_final"),
        lambda at: (at / "model_final" / "weights").write_bytes(b""),
    ],
)
def test_a_loop_of_ones_own_moves_the_earlier_run_before_it_writes(used, finished, write):
    args = arguments(used)
    default_setup(LazyConfig.apply_overrides(LazyConfig.load(GPT), args.opts), args)
    write(used)
    (earlier,) = (used / "previous").iterdir()
    assert contents(earlier) == contents(finished) and (used / "config.yaml").exists()
    assert (used / "log.txt").read_text().count("Run plan") == 1


def test_a_checkpoint_that_would_not_move_is_not_taken_over_by_a_new_run(used):
    (used / "model_0000001").rename(used / "epoch1")
    before = contents(used)
    with pytest.raises(CheckpointError, match="already holds checkpoints, such as epoch1"):
        run(used)
    assert contents(used) == before


CATCHES_THE_REFUSAL = """
from libai.engine.main import main
try:
    main()
except Exception as error:
    print("caught", error)
"""


def test_a_refusal_that_the_script_catches_changes_nothing_at_its_end(used, finished, tmp_path):
    (script := tmp_path / "script.py").write_text(CATCHES_THE_REFUSAL)
    done = train(used, *SMALL, "--resume", "dataloader.train.dataset._target_=gone.Tokens", script=script)
    assert "caught" in done.stdout and contents(used) == contents(finished)


WRITES_BY_HAND = """
import pathlib, sys
from libai.config import LazyConfig
from libai.engine import default_setup

default_setup(LazyConfig.apply_overrides(LazyConfig.load(sys.argv[1]), [f"train.output_dir={sys.argv[2]}"]))
pathlib.Path(sys.argv[2], "model_7").mkdir()
"""


def test_a_script_that_writes_by_hand_gets_its_records_when_it_ends(used, finished, tmp_path):
    (script := tmp_path / "script.py").write_text(WRITES_BY_HAND)
    run_ranks(1, script, GPT, used)
    (earlier,) = (used / "previous").iterdir()
    assert contents(earlier) == contents(finished)
    assert (used / "model_7").is_dir() and "Run plan" in (used / "log.txt").read_text()
