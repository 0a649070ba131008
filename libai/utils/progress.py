"""Tells the launcher how a run is getting on, so that it can notice a stall. Without our launcher it does nothing."""

import math
import time
from collections.abc import Callable
from typing import Literal

# The run is being set up; an update has ended; other work, such as evaluation, moves on; training is over.
Kind = Literal["began", "updated", "worked", "ended"]

_INTERVAL_SECONDS = 1.0
_listener: Callable[[Kind], None] | None = None
_told_at: dict[Kind, float] = {}


def listen(listener: Callable[[Kind], None]) -> None:
    global _listener
    _listener = listener


def note(kind: Kind) -> None:
    """Cheap enough for every batch: a repeated kind is passed on at most once a second."""
    now = time.monotonic()
    if kind in ("began", "ended"):
        _told_at.clear()
    if _listener is not None and now - _told_at.get(kind, -math.inf) >= _INTERVAL_SECONDS:
        _told_at[kind] = now
        _listener(kind)
