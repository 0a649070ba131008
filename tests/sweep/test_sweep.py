import json
import subprocess
import sys

import pytest

from libai.errors import ConfigError
from libai.sweep.grid import Point, points_of
from libai.sweep.run import _Record
from libai.sweep.table import table_of
from libai.utils.events import EventStorage
from tests.ranks import launch_env
from tests.runs import GPT, column, train

SHORT = (
    "train.train_iter=3",
    "graph.enabled=False",
    "train.evaluation.enabled=True",
    "model.cfg.hidden_layers=1",
)


def sweep(folder, *words, ranks=1):
    command = [sys.executable, "-m", "libai.cli", "sweep", GPT, str(ranks), f"train.output_dir={folder}"]
    return subprocess.run(
        [*command, *SHORT, *words], env=launch_env(), capture_output=True, text=True, timeout=900
    )


def table(result):
    return [line.split() for line in result.stdout[result.stdout.rindex("optim.lr  ") :].splitlines()[:-1]]


def test_a_sweep_passes_a_diverging_point_and_a_wider_one_skips_what_is_done(tmp_path):
    first = sweep(tmp_path, "--over", "optim.lr=1e30,1e-5")
    assert first.returncode == 0, first.stderr
    done = (tmp_path / "optim.lr=1e-5/log.txt").read_text()
    second = sweep(tmp_path, "--over", "optim.lr=1e30,1e-5,1e-2")
    assert second.returncode == 0 and second.stderr.count("has already") == 2, second.stderr
    assert (tmp_path / "optim.lr=1e-5/log.txt").read_text() == done

    losses = {rate: column(tmp_path / f"optim.lr={rate}", "eval/lm_loss")[-1] for rate in ("1e-5", "1e-2")}
    finished = [[rate, f"{losses[rate]:.5g}", "finished"] for rate in sorted(losses, key=losses.get)]
    assert table(second) == [["optim.lr", "eval/lm_loss", "status"], *finished, ["1e30", "-", "diverged"]]
    assert "optim.lr=1e-2" in (tmp_path / "report.html").read_text()


def test_a_script_of_the_users_own_runs_each_point(tmp_path):
    (script := tmp_path / "mine.py").write_text(
        "import sys, pathlib\n"
        "folder = pathlib.Path(sys.argv[-1].partition('=')[2])\n"
        "folder.mkdir()\n"
        "(folder / 'arguments').write_text(' '.join(sys.argv[1:]))\n"
    )
    result = sweep(tmp_path / "runs", "--over", "optim.lr=0.5", "--script", script)
    assert result.returncode == 0, result.stderr
    arguments = (tmp_path / "runs/optim.lr=0.5/arguments").read_text().split()
    assert arguments[:2] == ["--config-file", str(GPT)] and "optim.lr=0.5" in arguments

    (namesake := tmp_path / "other/mine.py").parent.mkdir()
    namesake.write_text(script.read_text().replace("'arguments'", "'other'"))
    assert sweep(tmp_path / "runs", "--over", "optim.lr=0.5", "--script", namesake).returncode == 0
    assert (tmp_path / "runs/optim.lr=0.5/other").exists()


@pytest.mark.parametrize(
    "points, message",
    [
        (None, 'no "points"'),
        ({"a=1": "failed"}, "of a=1"),
        ({"a=1": {"status": "done"}}, "one of unfinished"),
    ],
)
def test_a_record_that_was_edited_wrongly_is_refused(tmp_path, points, message):
    (path := tmp_path / "sweep.json").write_text(json.dumps(dict(version=1, points=points)))
    with pytest.raises(ConfigError, match=message):
        _Record(path)


def test_a_mistake_in_the_last_point_is_found_before_the_first_starts(tmp_path):
    result = sweep(tmp_path / "runs", "--over", "train.dist.tensor_parallel_size=1,2")
    assert result.returncode == 1 and "point train.dist.tensor_parallel_size=2" in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.full_matrix
def test_a_changed_config_is_run_again_and_a_stopped_point_resumes(tmp_path):
    words = "--over", "optim.lr=1e-2", f"train.checkpointer.save_dir={tmp_path}/saved"
    assert sweep(tmp_path, *words, ranks=2).returncode == 0
    stopped = sweep(tmp_path, *words, "train.seed=5", "train.time_limit_minutes=1e-3", ranks=2)
    assert stopped.returncode == 143 and "config has changed" in stopped.stderr
    assert sweep(tmp_path, *words, "train.seed=5", ranks=2).returncode == 0
    point, (earlier,) = tmp_path / "optim.lr=1e-2", (tmp_path / "previous").iterdir()
    assert "Training from iteration 1 " in (point / "log.txt").read_text()
    assert len(list(tmp_path.glob("saved/optim.lr=1e-2.*/model_final"))) == 2 and column(point) != column(
        earlier
    )
    train(tmp_path / "again", "train.checkpointer.save_dir=null", config=point / "config.yaml", ranks=2)
    assert column(tmp_path / "again") == column(point)


def test_values_are_split_outside_brackets_and_quotes():
    points = points_of(["a=(0.9,0.95), [1,[2]]", "b='x,y',../z"], [])
    assert [point.overrides for point in points] == [
        [f"a={a}", f"b={b}"] for a in ("(0.9,0.95)", "[1,[2]]") for b in ("'x,y'", "../z")
    ]
    names = {point.name for point in [*points, *points_of(["b=/z,_z," + "z" * 300], [])]}
    assert len(names) == 7 and not any("/" in name or len(name) > 130 for name in names)


@pytest.mark.parametrize(
    "axes, message",
    [
        (["a"], "KEY=A,B"),
        (["a=1,,2"], "KEY=A,B"),
        (["a=[1,2"], "KEY=A,B"),
        (["a=1,1"], "a value twice"),
        (["a=1", "a=2"], "given twice"),
        (["fixed=1,2"], "given twice"),
        (["train.output_dir=a,b"], "a folder of its own"),
        ([f"k{n}=1,2" for n in range(40)], "the limit"),
    ],
)
def test_a_wrong_grid_is_refused(axes, message):
    with pytest.raises(ConfigError, match=message):
        points_of(axes, ["fixed=3"])


@pytest.mark.parametrize(
    "metric, mode, heading, order",
    [
        ("Acc@1", "min", "Acc@1", "abc"),
        ("lm_loss", "min", "eval/lm_loss", "abc"),
        ("acc", "max", "dev/acc", "bac"),
        ("dev/acc", "min", "dev/acc", "abc"),
        (None, "max", "total_loss", "bac"),
    ],
)
def test_the_table_is_sorted_by_the_last_value(tmp_path, metric, mode, heading, order):
    points = [Point({"k": name}) for name in "cab"]
    for point, last in zip(points, (9, 1, 2), strict=True):
        rows = []
        for iteration, x in enumerate((-last, last)):
            storage = EventStorage()  # which decides the names
            storage.put_scalars(total_loss=-x, lm_loss=-x, acc=-x)
            storage.put_evaluation({"Acc@1": x, "lm_loss": x, "dev/acc": x})
            rows.append({"iteration": iteration, **{name: got[0] for name, got in storage.latest().items()}})
        (tmp_path / point.name).mkdir()
        (tmp_path / point.name / "metrics.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    head, *lines = table_of(tmp_path, points, ["failed", "finished", "finished"], metric, mode).splitlines()
    assert head.split()[1] == heading and "".join(line[0] for line in lines) == order
