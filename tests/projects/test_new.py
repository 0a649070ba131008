"""Forking a template in an empty folder, as a user types it."""

import re
import subprocess
import sys

import pytest

from libai.cli import main
from libai.cli.new import TEMPLATES
from tests.ranks import ROOT, launch_env
from tests.runs import column, metrics


def shell(script, folder):
    script = f'set -e\nlibai() {{ "$LIBAI_PYTHON" -m libai.cli "$@"; }}\n{script}'
    env = launch_env({"LIBAI_PYTHON": sys.executable})
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_fork_trains_and_its_yaml_repeats_the_run(tmp_path):
    shell(
        """
        libai new mine
        bash projects/mine/train.sh tools/train_net.py projects/mine/configs/config.py 1 \\
            train.train_iter=30 optim.lr=2e-3 train.log_period=1 model.cfg.hidden_layers=1
        libai train output/mine/config.yaml 1 train.output_dir=again
        """,
        tmp_path,
    )
    run = tmp_path / "output" / "mine"
    losses, saved = column(run), (run / "config.yaml").read_text()
    assert len(losses) == 30 and losses[-1] < losses[0] / 2 and metrics(run)[-1]["Acc@1"] > 80
    assert column(tmp_path / "again") == losses
    assert "projects.mine.modeling" in saved and "my_project" not in saved


def test_the_guide(tmp_path):
    guide = (ROOT / "docs" / "new-project.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
        if language == "bash":
            shell(code, tmp_path)
        else:
            (tmp_path / code.split()[1]).write_text(code)  # its first line names the file
    first, again = tmp_path / "output" / "bag", tmp_path / "output" / "again"
    assert f"Acc@1={metrics(first)[-1]['Acc@1']}`" in guide
    assert column(again) == pytest.approx(column(first), abs=1e-4) and len(column(first)) == 30


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_fork_refers_to_itself_alone(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "mine", "--template", template]) == 0
    text = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert set(re.findall(r"\bprojects[./](\w+)", text)) == {"mine"} and f"output/{template}" not in text
    assert ('schedule = "dualpipev"' in text) == (template == "dualpipev")


def test_bad_names_and_used_folders_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "projects" / "mine").mkdir(parents=True)
    for name, message in {
        "my-idea": "my_idea",
        "../up": "letters",
        "class": "letters",
        "mine": "exists",
    }.items():
        assert main(["new", name]) != 0 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["projects", "mine"]
