"""Tells the launcher how a run is getting on, so that it can notice a stall. Without our launcher it does nothing."""

import time
from collections.abc import Callable
from typing import Literal

# The run is being set up; an update has ended; other work, such as evaluation, moves on; training is over.
Kind = Literal["began", "updated", "worked", "ended"]

_INTERVAL_SECONDS = 1.0
_listener: Callable[[Kind], None] | None = None
_last: tuple[Kind | None, float] = None, 0.0


def listen(listener: Callable[[Kind], None]) -> None:
    global _listener
    _listener = listener


def note(kind: Kind) -> None:
    """Cheap enough for every batch: a repeated kind is passed on at most once a second."""
    global _last
    if _listener is not None and (kind != _last[0] or time.monotonic() - _last[1] >= _INTERVAL_SECONDS):
        _last = kind, time.monotonic()
        _listener(kind)
