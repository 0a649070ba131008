"""Starts the ranks of a run, watches them, and ends or restarts them all when one fails. Imports no OneFlow."""

import os
from collections.abc import Callable, Sequence

from libai.errors import LibaiError
from libai.launch import jobs
from libai.launch.settings import read_settings
from libai.launch.supervisor import Supervisor
from libai.launch.terminal import tell
from libai.native.build import ensure_built
from libai.utils.failure import describe

__all__ = ["launch", "supervise"]


def launch(script: str, args: Sequence[str], nproc: int | str, command: str, *, heals: bool = True) -> int:
    """Run `script` (a file, or `module:function`) on `nproc` ranks of this host; return the exit code.

    `command` is what the user typed, for the run's record. Without `heals`, LIBAI_MAX_RESTARTS has no effect: for
    a benchmark or a check, a crash is a result. Call this from the main thread.
    """
    message, code = supervise(script, args, nproc, command, heals=heals)
    if message:
        tell(message)
    return code


def supervise(
    script: str,
    args: Sequence[str],
    nproc: int | str,
    command: str,
    watch: Callable[[], str] = str,
    *,
    heals: bool = True,
) -> tuple[str, int]:
    """`launch`, but the cause of a failure is returned. The run also fails once `watch()` gives a cause."""
    try:
        settings = read_settings(script, args, nproc, os.environ.get("LIBAI_COMMAND", command))
        ensure_built()  # once here, so that the ranks find the kernels compiled
        restarts, most, saved_runs = 0, settings.max_restarts if heals else 0, 0
        while True:
            attempt = Supervisor(settings, watch, saved_runs)
            message, code = attempt.run()
            if not attempt.may_heal() or restarts == most:
                break
            restarts, saved_runs = restarts + 1, attempt.saved_runs
            tell(f"{message}\nStarting the ranks again: restart {restarts} of {most} (LIBAI_MAX_RESTARTS).")
        if attempt.may_heal() and most:
            message += f"\nGiving up after {most} restart{'s' * (most > 1)} (LIBAI_MAX_RESTARTS)."
        if attempt.must_requeue() and settings.host == 0:
            jobs.requeue()
        return message, code
    except (LibaiError, KeyboardInterrupt) as error:
        return describe(error)
