import re
import subprocess
import sys

import pytest

from libai.cli import COMMANDS, main
from tests.ranks import launch_env


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)])
def test_every_command_has_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: libai", *words]))


def test_an_unknown_command_lists_the_real_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["trian"])
    assert "'train'" in capsys.readouterr().err


def test_train_refuses_a_forgotten_rank_count(capsys):
    assert main(["train", "config.py", "train.train_iter=3"]) == 1
    assert "N is the number of ranks" in capsys.readouterr().err


def test_help_has_an_example_of_each_command_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "libai.cli", "--help"]
    done = subprocess.run(command, env=launch_env(), capture_output=True, text=True, check=True)
    assert all(f"\n  libai {name}" in done.stdout for name in COMMANDS)
    assert not re.search("oneflow|numpy|omegaconf", done.stderr)


def test_env_names_versions_and_kernels_but_no_credentials(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "SECRET")
    monkeypatch.setenv("OMP_PROC_BIND", "false")
    assert main(["env"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"oneflow: +0\.9\.0\n.*device: +cpu\n.*BLAS: .*threads: \d", text, re.S)
    assert "OMP_PROC_BIND=false" in text and "SECRET" not in text


def test_train_takes_flags_anywhere_and_refuses_a_misspelt_one(capsys, monkeypatch):
    monkeypatch.setattr("libai.cli.train.launch", lambda script, args, nproc, command: [nproc, *args])
    words = main(["train", "--resume", "c.py", "2", "a=1", "--dry-run", "+b=2"])
    assert words == ["2", "--config-file", "c.py", "--resume", "--dry-run", "a=1", "+b=2"]
    with pytest.raises(SystemExit, match="2"):
        main(["train", "c.py", "2", "--dryrun"])
    assert "--dryrun" in capsys.readouterr().err


def test_a_job_scripts_variables_do_not_make_a_command_wait_for_ranks():
    job = dict(WORLD_SIZE=2, RANK=0, LOCAL_RANK=0, MASTER_ADDR="127.0.0.1", MASTER_PORT=1, LIBAI_LOOPBACK=1)
    command = [sys.executable, "-m", "libai.cli", "env"]
    assert "CPU kernels" in subprocess.check_output(command, env=launch_env(job), text=True, timeout=240)


def test_plan_imports_from_the_working_folder_as_training_does(tmp_path, monkeypatch, capsys):
    (tmp_path / "beside_the_config.py").write_text(
        "from libai.errors import ConfigError\nraise ConfigError('found')"
    )
    (tmp_path / "run.py").write_text("import beside_the_config")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    assert main(["plan", "run.py", "2"]) == 1
    assert "ConfigError: found" in capsys.readouterr().err
