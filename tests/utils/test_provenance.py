import subprocess
import sys

import omegaconf
import pytest

from libai.utils.provenance import differences, read_record, run_record, write_record


def git(*args):
    command = [
        "git",
        "-c",
        "user.name=A",
        "-c",
        "user.email=a@example.com",
        "-c",
        "commit.gpgsign=false",
        *args,
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_record_round_trip(tmp_path, monkeypatch):
    monkeypatch.delenv("LIBAI_COMMAND", raising=False)
    monkeypatch.setattr(sys, "argv", ["train.py", "out=输出 #1\udc80"])
    record = run_record({"train": "abc"})
    assert record["command"] == "train.py 'out=输出 #1\udc80'"
    assert record["packages"]["omegaconf"] == omegaconf.__version__
    write_record(tmp_path, record)
    assert read_record(tmp_path) == record
    monkeypatch.setenv("LIBAI_COMMAND", "bash train.sh x")
    again = run_record({"train": "abc"})
    assert again["command"] == "bash train.sh x" and differences(record, again) == []


def test_credentials_are_not_recorded(monkeypatch):
    secrets = (
        "+train.checkpointer.storage_options.key=SECRET 'train.checkpointer={storage_options:{a: SECRET}}'"
    )
    monkeypatch.setenv("LIBAI_COMMAND", f"train.sh optim.lr=1 {secrets} out=s3://me:SECRET@bucket/run")
    command = run_record({})["command"]
    assert "SECRET" not in command and "optim.lr=1" in command and "bucket/run" in command


def test_differences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("1")
    git("init")
    git("add", "net.py")
    git("commit", "-m", "one")
    first = run_record({"train": "abc"})
    assert first["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False, "changes": None}

    (tmp_path / "net.py").write_text("1")
    (tmp_path / "untracked.log").touch()
    assert differences(first, run_record({"train": "abc"})) == []

    (tmp_path / "net.py").write_text("2")
    edited = run_record({"train": "abc"})
    assert edited["git"]["dirty"] and "uncommitted" in differences(first, edited)[0]

    git("commit", "-am", "two")
    later = run_record({"train": "xyz"})
    later["packages"]["numpy"] = "0.1"
    version, commit, data = differences(first, later)
    assert version.startswith("numpy was") and version.endswith("now 0.1.")
    assert git("rev-parse", "HEAD")[:12] in commit
    assert "train" in data and "abc" in data and "xyz" in data


def test_a_record_of_version_1_is_read(tmp_path):
    record = {**run_record({"train": "abc"}), "version": 1}
    del record["script_folder"]
    write_record(tmp_path, record)
    assert read_record(tmp_path) == record


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 1}', '{"version": 3, "packages": {}, "data": {}}'])
def test_an_unreadable_record_is_ignored_aloud(tmp_path, caplog, text):
    assert read_record(tmp_path) is None and not caplog.text
    (tmp_path / "run.json").write_text(text)
    assert read_record(tmp_path) is None and "run.json" in caplog.text
