"""Hooks that report a run's progress: its time, the writers, and a progress bar."""

import logging
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

from libai import parallel
from libai.engine.hooks.base import HookBase, is_due
from libai.errors import ConfigError
from libai.parallel import shards
from libai.utils.events import EventWriter, format_duration

logger = logging.getLogger(__name__)


class IterationTimer(HookBase):
    """Stores each iteration's seconds as `time`; as the first hook, it leaves out the others' `after_step`.

    The closing summary of speed ignores the first `warmup_iter` iterations, which include compilation.
    """

    def __init__(self, warmup_iter: int = 3) -> None:
        self._warmup_iter = warmup_iter
        self.before_train()

    def before_train(self) -> None:
        self._train_start = self._step_start = time.perf_counter()
        self._steps = 0
        self._seconds = self._warm_seconds = 0.0

    def before_step(self) -> None:
        self._step_start = time.perf_counter()

    def after_step(self) -> None:
        shards.wait_for_ops()  # the optimizer's step may still be queued
        seconds = time.perf_counter() - self._step_start
        self.trainer.storage.put_scalar("time", seconds)
        self._steps += 1
        self._seconds += seconds
        if self._steps > self._warmup_iter:
            self._warm_seconds += seconds

    def after_train(self) -> None:
        total, warm_steps = time.perf_counter() - self._train_start, self._steps - self._warmup_iter
        if warm_steps > 0:
            logger.info(
                "Overall training speed: %d iterations in %s (%.4f s/iter)",
                warm_steps,
                format_duration(self._warm_seconds),
                self._warm_seconds / warm_steps,
            )
        hooks = total - self._seconds
        logger.info("Total training time: %s (%s on hooks)", format_duration(total), format_duration(hooks))


class PeriodicWriter(HookBase):
    """Calls the writers every `period` iterations, and in every iteration that had an evaluation."""

    def __init__(self, writers: Iterable[EventWriter], period: int = 20) -> None:
        self._writers, self._period = list(writers), period
        self._wrote_last_iteration = False
        for writer in self._writers:
            if not isinstance(writer, EventWriter):
                raise ConfigError(f"A writer must be a libai.utils.events.EventWriter, not {writer!r}.")

    def after_step(self) -> None:
        if is_due(self.trainer, self._period) or self.trainer.storage.evaluation():
            self._write()
            self._wrote_last_iteration = self.trainer.iter + 1 == self.trainer.max_iter

    def after_train(self) -> None:
        with ExitStack() as stack:
            for writer in self._writers:
                stack.callback(writer.close)
            if self._wrote_last_iteration:
                # Once more, for what later hooks have stored since.
                storage = self.trainer.storage
                stack.callback(setattr, storage, "iter", storage.iter)
                storage.iter = self.trainer.max_iter - 1
                self._write()

    def _write(self) -> None:
        for writer in self._writers:
            writer.write()


class ProgressBar(HookBase):
    """A bar below the log lines, on rank 0 and only when standard error is a terminal."""

    def __init__(self, max_iter: int) -> None:
        self._max_iter = max_iter
        self._bar: Any = None

    def before_train(self) -> None:
        if parallel.is_main_process() and sys.stderr.isatty():
            start = self.trainer.start_iter
            self._bar = tqdm(total=self._max_iter, initial=start, dynamic_ncols=True, leave=False, miniters=1)

    def after_step(self) -> None:
        if self._bar is not None:
            if loss := self.trainer.storage.latest().get("total_loss"):
                self._bar.set_postfix_str(f"loss={loss[0]:.4g}", refresh=False)
            self._bar.update()

    def after_train(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
