"""Lets a run put off changing its output folder until something is about to write there.

The default trainer says itself when its run is sure to start. A script with a loop of its own cannot, so the
writers and the checkpointer announce their first write here.
"""

import os
from collections.abc import Callable

_waiting: dict[str, Callable[[], None]] = {}


def wait_for(folder: str | os.PathLike[str], prepare: Callable[[], None]) -> None:
    """Have `prepare` called before the next announced write into `folder`."""
    _waiting[os.path.realpath(folder)] = prepare


def announce(folder: str | os.PathLike[str]) -> None:
    if prepare := _waiting.pop(os.path.realpath(folder), None):
        prepare()
