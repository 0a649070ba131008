"""How a checkpoint operation can fail, and how all ranks come to fail alike."""

import logging
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from libai import parallel
from libai.errors import CheckpointError, LibaiError

T = TypeVar("T")
logger = logging.getLogger(__name__)

RETRY_PAUSES = (0.5, 2.0, 8.0)  # seconds before each further attempt


class DamagedCheckpointError(CheckpointError):
    """What is stored is not what was saved. An older checkpoint may do."""


class TransientStorageError(CheckpointError):
    """A remote store failed in a way that may pass."""


def as_checkpoint_error(error: Exception) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, LibaiError):
        return CheckpointError(str(error))
    # Probably the user's own `state_dict`, whose traceback has to reach the rank that prints.
    return CheckpointError(f"On rank {parallel.get_rank()}:\n{''.join(traceback.format_exception(error))}")


def _failing_as_checkpoint(work: Callable[[], T]) -> T:
    try:
        return work()
    except Exception as error:
        raise as_checkpoint_error(error) from None


def gather(work: Callable[[], T]) -> list[T]:
    """`parallel.on_each_rank`, with any failure as a `CheckpointError`."""
    return parallel.on_each_rank(lambda: _failing_as_checkpoint(work))


def together(work: Callable[[], T]) -> T:
    """Like `gather`, but each rank keeps its own result."""
    kept: list[T] = []
    gather(lambda: kept.append(work()))
    return kept[0]


def on_main(work: Callable[[], T]) -> T:
    """`parallel.on_main`, with any failure as a `CheckpointError`."""
    return parallel.on_main(lambda: _failing_as_checkpoint(work))


def retrying(work: Callable[[], T]) -> T:
    for pause in RETRY_PAUSES:
        try:
            return work()
        except TransientStorageError as error:
            logger.warning("%s Trying again in %g s.", error, pause)
            time.sleep(pause)
    try:
        return work()
    except TransientStorageError as error:
        raise CheckpointError(f"{error} Gave up after {len(RETRY_PAUSES) + 1} attempts.") from None
