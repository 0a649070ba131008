"""The hook that steps the learning-rate schedule."""

from collections import Counter
from typing import Any

from libai.engine.hooks.base import HookBase
from libai.runtime import flow


class LRScheduler(HookBase):
    """Stores the rate that this iteration used as `lr`, then steps the scheduler.

    Where groups differ, `lr` is the rate that most parameter tensors have. `ReduceLROnPlateau` is stepped
    with `total_loss`. The optimizer and scheduler default to the trainer's.
    """

    def __init__(self, optimizer: Any = None, scheduler: Any = None) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler

    def after_step(self) -> None:
        optimizer = self._optimizer or self.trainer.optimizer
        scheduler = self._scheduler or self.trainer.lr_scheduler
        storage = self.trainer.storage
        tensors: Counter[float] = Counter()
        for group in optimizer.param_groups:
            tensors[group["lr"]] += len(group["params"])
        storage.put_scalar("lr", tensors.most_common(1)[0][0], smoothing_hint=False)
        if isinstance(scheduler, flow.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(storage.history("total_loss").latest())
        elif scheduler is not None:
            scheduler.step()
