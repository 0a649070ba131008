"""One HTML page about one or more runs. Imports no OneFlow."""

from collections.abc import Sequence
from pathlib import Path

from libai.config.text import write_text
from libai.report.page import render
from libai.report.runs import read_runs

__all__ = ["write_report"]


def write_report(folders: Sequence[str | Path], path: str | Path) -> None:
    """Write a self-contained page about the runs in `folders`, which may be live or may have crashed."""
    # A folder's name need not be UTF-8.
    write_text(Path(path), render(read_runs(folders)).encode(errors="replace").decode())
