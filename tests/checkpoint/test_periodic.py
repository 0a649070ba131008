import itertools
import shutil

import pytest

from libai.checkpoint import Checkpointer, PeriodicCheckpointer
from libai.checkpoint.store import LocalStore
from libai.errors import ConfigError
from tests.checkpoint.states import assert_equal, data_files, flip_last_byte, folders, network


def start(folder, max_to_keep=2, period=2, **options):
    checkpointer = Checkpointer(network(0), folder, **options)
    first = checkpointer.resume_or_load("").get("iter", 0)
    return PeriodicCheckpointer(checkpointer, period, 11, max_to_keep), first


def run_until(folder, stop, **options):
    periodic, first = start(folder, **options)
    for iteration in range(first, stop):
        periodic.step(iteration)
    periodic.checkpointer.wait()
    return periodic


@pytest.mark.parametrize("background", [False, True])
def test_retention_spans_restarts_and_counts_forced_saves(tmp_path, background):
    run_until(tmp_path, 5, background=background).checkpointer.save("model_best", tag_last=True)
    run_until(tmp_path, 7, background=background).save_now(6)
    assert folders(tmp_path) == ["model_0000005", "model_0000006", "model_best"]
    run_until(tmp_path, 11, background=background)
    assert folders(tmp_path) == ["model_0000007", "model_0000009", "model_best", "model_final"]
    assert (tmp_path / "last_checkpoint").read_text() == "model_final" and start(tmp_path)[1] == 11


def test_a_damaged_checkpoint_does_not_push_out_a_good_one(tmp_path):
    run_until(tmp_path, 4)
    flip_last_byte(data_files(tmp_path / "model_0000003")[0])
    periodic, first = start(tmp_path, period=5)
    assert first == 2
    periodic.step(4)
    assert folders(tmp_path) == ["model_0000001", "model_0000003", "model_0000004"]
    periodic.step(9)
    assert folders(tmp_path) == ["model_0000004", "model_0000009"]


def test_only_our_own_files_are_ever_deleted(tmp_path):
    run_until(tmp_path, 2)
    (tmp_path / "model_0000001/notes.txt").write_text("mine")
    (tmp_path / "inference").mkdir()
    run_until(tmp_path, 8)
    assert folders(tmp_path)[:2] == ["inference", "model_0000001"]
    assert [path.name for path in (tmp_path / "model_0000001").iterdir()] == ["notes.txt"]


def test_the_folder_can_be_resumed_between_any_two_file_operations(tmp_path, monkeypatch):
    """A copy of the folder at each such moment is what a kill there would leave."""
    live, moments, count = tmp_path / "live", [], itertools.count()

    def saver(seed):
        return PeriodicCheckpointer(Checkpointer(network(seed), live), 1, 1, max_to_keep=1)

    def copying(operation):
        def wrapper(*args):
            operation(*args)
            moments.append(shutil.copytree(live, tmp_path / str(next(count))))

        return wrapper

    saver(0).checkpointer.save("model_best", iteration=0)
    saver(0).step(0)
    with monkeypatch.context() as patch:
        for name in "_write", "_publish", "_remove":
            patch.setattr(LocalStore, name, copying(getattr(LocalStore, name)))
        saver(1).checkpointer.save("model_best", iteration=1)
        saver(1).step(1)

    seen = []
    for folder in moments:
        checkpointer = Checkpointer(network(9), folder)
        for name in "model_best", "model_final", (folder / "last_checkpoint").read_text():
            iteration = checkpointer.load(folder / name)["iteration"]
            assert_equal(checkpointer.model, network(iteration))
        seen.append(checkpointer.resume_or_load("")["iteration"])
        PeriodicCheckpointer(checkpointer, 1, max_to_keep=1).step(2)
        assert folders(folder) == ["model_0000002", "model_best", "model_final"]
        assert [len(list((folder / name).iterdir())) for name in folders(folder)] == [2, 2, 2]
    assert len(seen) > 15 and seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.parametrize("settings", [dict(period=-1), dict(period=0.5), dict(period=1, max_to_keep=0)])
def test_bad_settings_are_refused(tmp_path, settings):
    with pytest.raises(ConfigError, match=list(settings)[-1]):
        PeriodicCheckpointer(Checkpointer(network(0), tmp_path), **settings)


def test_checkpointers_that_share_a_folder_agree_on_the_newest(tmp_path):
    first, second = Checkpointer(network(0), tmp_path), Checkpointer(network(0), tmp_path)
    for iteration, (checkpointer, name) in enumerate(
        [(first, "c"), (second, "b"), (second, "c"), (first, "a")]
    ):
        checkpointer.save(name, iteration=iteration)
    assert second.resume_or_load("")["iteration"] == 3
