"""What an output folder says about its run. No config is executed, and nothing in the folder is changed."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from libai.config.compare import read_flat, without_secrets
from libai.errors import ConfigError
from libai.report.curves import Curve, read_curves
from libai.utils.provenance import read_record

_FILES = ("metrics.json", "config.yaml")


@dataclass
class Run:
    name: str
    curves: dict[str, Curve] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    commands: dict[str, str] = field(default_factory=dict)  # by what each does
    notes: list[str] = field(default_factory=list)


def read_runs(paths: Sequence[str | Path]) -> list[Run]:
    folders = list(dict.fromkeys(_run_folder(Path(path)) for path in paths))
    # A run's name is as much of the end of its path as tells it from the others.
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [_read_run(str(folder.relative_to(shared)), folder) for folder in folders]


def _is_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _FILES)


def _run_folder(path: Path) -> Path:
    folder = path.parent if path.name in _FILES else path
    if _is_run(folder):
        return Path(os.path.abspath(folder))
    if not os.path.isdir(folder):
        raise ConfigError(f"{path} is not a folder. Name a run's train.output_dir.")
    inside = [str(child) for child in sorted(folder.glob("*")) if _is_run(child)]
    remedy = (
        f"These in it are runs: {shlex.join(inside[:10])}" if inside else "Name a run's train.output_dir."
    )
    raise ConfigError(f"{path} has no metrics.json and no config.yaml. {remedy}")


def _read_run(name: str, folder: Path) -> Run:
    run = Run(name)
    try:
        run.curves, run.notes = read_curves(folder / "metrics.json")
    except OSError as error:
        run.notes.append(f"metrics.json cannot be read: {error.strerror}.")
    try:
        saved = read_flat(folder / "config.yaml")
        run.config = {key: without_secrets(key, value) for key, value in saved.items()}
    except ConfigError as error:
        run.notes.append(str(error))
    run.commands = _commands(folder, read_record(folder) or {})
    return run


def _commands(folder: Path, record: dict[str, Any]) -> dict[str, str]:
    typed, place = str(record.get("command", "")), str(record.get("working_folder", "."))
    config = folder / "config.yaml"
    commands = {"Started by": typed} if typed else {}
    try:
        words = [word for word in shlex.split(typed) if not word.startswith("--")] or [
            "libai",
            "train",
            "",
            "1",
        ]
    except ValueError:
        words = []
    # Where CONFIG stands, followed by N. Of any other command, only its author knows that.
    at = 2 if words[:2] == ["libai", "train"] else 3 if "".join(words[1:2]).endswith("train.sh") else None
    if at and config.is_file() and len(words) > at + 1:
        shown = config.relative_to(place) if config.is_relative_to(place) else config
        commands["Rerun from its saved config"] = shlex.join([*words[:at], str(shown), words[at + 1]])
    prefix = "" if place == "." else f"cd {shlex.quote(place)} && "
    return {label: prefix + command for label, command in commands.items()}
