"""Lets a run put off changing its output folder until something is about to write there.

The default trainer says itself when its run is sure to start. A script with a loop of its own cannot, so the
writers and the checkpointer announce their first write here. A user's own writes are not announced, and are
noticed through Python's audit events instead.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# The audit events that overwrite or delete, each with the place of the path among its arguments.
_CHANGES = {"open": 0, "os.mkdir": 0, "os.remove": 0, "os.rename": 1, "shutil.rmtree": 0}

_waiting: dict[str, Callable[[], None]] = {}
_guarded: dict[Path, Callable[[], None]] = {}


def wait_for(folder: str | os.PathLike[str], prepare: Callable[[], None]) -> None:
    """Have `prepare` called before the next announced write into `folder`."""
    _waiting[os.path.realpath(folder)] = prepare


def announce(folder: str | os.PathLike[str]) -> None:
    if prepare := _waiting.pop(os.path.realpath(folder), None):
        prepare()


def guard(folder: Path, names: Iterable[str], prepare: Callable[[], None]) -> None:
    """Have `prepare` called once, before Python code in this process changes any of `names` in `folder`."""
    _guarded.update({folder.resolve() / name: prepare for name in names})
    _listen()


def forget() -> None:
    _waiting.clear()
    _guarded.clear()


@functools.cache  # An audit hook cannot be removed, so it is added once.
def _listen() -> None:
    sys.addaudithook(_notice)
    os.register_at_fork(after_in_child=forget)


def _notice(event: str, arguments: tuple[Any, ...]) -> None:
    if not _guarded or event not in _CHANGES or (event == "open" and not arguments[2] & os.O_ACCMODE):
        return
    if isinstance(given := arguments[_CHANGES[event]], int):  # a file that is already open
        return
    path = Path(os.path.realpath(os.fsdecode(given)))
    if prepare := next(filter(None, map(_guarded.get, (path, *path.parents))), None):
        _guarded.clear()
        prepare()
        # The caller may have seen that the path exists, so an empty one stands in for what has moved.
        (path if event == "shutil.rmtree" else path.parent).mkdir(parents=True, exist_ok=True)
        if event == "os.remove":
            path.touch()
