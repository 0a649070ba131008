"""The trainer's hooks. A period fires when it divides `iter + 1`, and in the last iteration.

A period of 0 or less fires in the last iteration only. The default order is timer, scheduler, evaluation,
writers, best checkpoint, periodic checkpoint: an iteration's row is on disk before its checkpoint is.
"""

from libai.engine.hooks.base import HookBase
from libai.engine.hooks.callback import CallbackHook
from libai.engine.hooks.evaluating import EvalHook
from libai.engine.hooks.progress import IterationTimer, PeriodicWriter, ProgressBar
from libai.engine.hooks.saving import BestCheckpointer, PeriodicCheckpointer
from libai.engine.hooks.schedule import LRScheduler

__all__ = [
    "BestCheckpointer",
    "CallbackHook",
    "EvalHook",
    "HookBase",
    "IterationTimer",
    "LRScheduler",
    "PeriodicCheckpointer",
    "PeriodicWriter",
    "ProgressBar",
]
