"""What a run was made with, kept beside its config so that a rerun can say what differs."""

import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import libai
from libai.config.text import write_text

VERSION = 1
_PACKAGES = ("oneflow", "numpy", "omegaconf", "pyyaml", "safetensors", "scipy-openblas32")


def run_record(data_fingerprint: dict[str, str]) -> dict[str, Any]:
    """The command, versions, git state and data of this process's run."""
    checkout = Path(libai.__file__).parents[1]
    return {
        "version": VERSION,
        "command": _without_secrets(os.environ.get("LIBAI_COMMAND") or shlex.join(sys.argv)),
        "working_folder": os.getcwd(),
        "packages": _package_versions(),
        # The user's project, or LiBai's own checkout when the run starts outside any repository.
        "git": _git_state(Path.cwd()) or (_git_state(checkout) if (checkout / ".git").exists() else None),
        "data": dict(data_fingerprint),
    }


def _without_secrets(command: str) -> str:
    """The command as typed, unless it has storage options or a password in a URL: those are masked."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    masked = [re.sub(r"://[^/]*@", "://***@", word) for word in words]
    masked = [f"{word.partition('=')[0]}=***" if "storage_options" in word else word for word in masked]
    return command if masked == words else shlex.join(masked)


def _package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "libai": libai.__version__}
    for name in _PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*args: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(folder), *args]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        # Plumbing, so that the user's diff settings do not change the digest.
        changes = git("diff-index", "--patch", "--full-index", "HEAD", "--")
    except (OSError, subprocess.SubprocessError):
        return None
    digest = hashlib.sha256(changes).hexdigest()[:16] if changes else None
    return {"commit": commit, "dirty": bool(changes), "changes": digest}


def write_record(output_dir: str | os.PathLike[str], record: dict[str, Any], name: str = "run.json") -> None:
    text = json.dumps(record, indent=2, ensure_ascii=False)
    # An argument that is not UTF-8 is held as lone surrogates; this writes them as JSON's own escapes.
    write_text(Path(output_dir, name), text.encode(errors="backslashreplace").decode() + "\n")


def read_record(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The record in a run's folder. A missing or unreadable one is no reason to stop, so that gives None."""
    path = Path(folder, "run.json")
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        record = None
    if (
        isinstance(record, dict)
        and record.get("version") == VERSION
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
