"""What a run was made with, kept beside its config so that a rerun can say what differs."""

import itertools
import json
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from libai.config.compare import without_secrets
from libai.config.text import write_text
from libai.utils.machine import checkout_state, git_state, package_versions

VERSION = 2  # version 1 has no script_folder
_PACKAGES = ("oneflow", "numpy", "omegaconf", "pyyaml", "safetensors", "scipy-openblas32")


def run_record(data_fingerprint: dict[str, str]) -> dict[str, Any]:
    """The command, versions, git state and data of this process's run."""
    return {
        "version": VERSION,
        "command": _masked(os.environ.get("LIBAI_COMMAND") or shlex.join(sys.argv)),
        "working_folder": os.getcwd(),
        # The launcher puts this folder on the import path too, so the config may name modules in it.
        "script_folder": _script_folder(),
        "packages": package_versions(*_PACKAGES),
        # The user's project, or LiBai's own checkout when the run starts outside any repository.
        "git": git_state(Path.cwd()) or checkout_state(),
        "data": dict(data_fingerprint),
    }


def _script_folder() -> str | None:
    script = sys.argv[0] if sys.argv else ""
    return os.path.dirname(os.path.realpath(script)) if os.path.isfile(script) else None


def _masked(command: str) -> str:
    """The command as typed, unless it has storage options or a password in a URL: those are masked."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    pairs = (word.partition("=") if "=" in word else ("", "", word) for word in words)
    masked = [key + sign + without_secrets(key + value, value) for key, sign, value in pairs]
    return command if masked == words else shlex.join(masked)


def write_record(output_dir: str | os.PathLike[str], record: dict[str, Any], name: str = "run.json") -> None:
    text = json.dumps(record, indent=2, ensure_ascii=False)
    # An argument that is not UTF-8 is held as lone surrogates; this writes them as JSON's own escapes.
    write_text(Path(output_dir, name), text.encode(errors="backslashreplace").decode() + "\n")


def record_to_compare(folder: Path) -> dict[str, Any] | None:
    """The run's first record that has fingerprints. A start that failed before reading its data left none."""
    first = read_record(folder)
    later = itertools.takewhile(bool, (read_record(folder, f"run.{n}.json") for n in itertools.count(1)))
    return next((record for record in itertools.chain([first], later) if record and record["data"]), first)


def read_record(folder: str | os.PathLike[str], name: str = "run.json") -> dict[str, Any] | None:
    """The record in a run's folder. A missing or unreadable one is no reason to stop, so that gives None."""
    path = Path(folder, name)
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        record = None
    if (
        isinstance(record, dict)
        and record.get("version") in (1, VERSION)
        and all(isinstance(record.get(key), dict) for key in ("packages", "data"))
        and isinstance(record.get("git"), dict | None)
    ):
        return record
    logging.getLogger(__name__).warning("%s is not a run record that this LiBai reads; it is ignored.", path)
    return None


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """One sentence for each thing that could make the new run differ from the old one."""
    found = []
    for name in sorted({*old["packages"], *new["packages"]}):
        before, now = (record["packages"].get(name, "not installed") for record in (old, new))
        if before != now:
            found.append(f"{name} was {before} and is now {now}.")
    old_git, new_git = old.get("git") or {}, new.get("git") or {}
    if old_git.get("commit") != new_git.get("commit"):
        before, now = (str(git.get("commit", "unknown"))[:12] for git in (old_git, new_git))
        found.append(f"The git commit was {before} and is now {now}.")
    elif old_git.get("changes") != new_git.get("changes"):
        found.append("The git commit is the same, but the uncommitted changes to it are not.")
    # A run that only evaluates has no training data, and that is no difference.
    for name in sorted(old["data"].keys() & new["data"].keys()):
        before, now = old["data"][name], new["data"][name]
        if before != now:
            found.append(f"The data of {name} has changed: its fingerprint was {before} and is now {now}.")
    return found
