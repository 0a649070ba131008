"""The trainer's hooks. A period fires when it divides `iter + 1`, and in the last iteration.

A period of 0 or less fires in the last iteration only. The default order is timer, scheduler, evaluation,
writers, best checkpoint, periodic checkpoint: an iteration's row is on disk before its checkpoint is.
"""

import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

from libai import checkpoint, parallel
from libai.engine.hook_base import HookBase, is_due
from libai.errors import ConfigError
from libai.evaluation.utils import flatten_results_dict
from libai.parallel import shards
from libai.runtime import flow
from libai.utils.events import EventWriter, format_duration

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

logger = logging.getLogger(__name__)

_Callback = Callable[[Any], object] | None


class CallbackHook(HookBase):
    """A hook made of functions, each of which is called with the trainer."""

    def __init__(
        self,
        *,
        before_train: _Callback = None,
        after_train: _Callback = None,
        before_step: _Callback = None,
        after_step: _Callback = None,
    ) -> None:
        self._before_train, self._after_train = before_train, after_train
        self._before_step, self._after_step = before_step, after_step

    def before_train(self) -> None:
        self._call(self._before_train)

    def after_train(self) -> None:
        self._call(self._after_train)

    def before_step(self) -> None:
        self._call(self._before_step)

    def after_step(self) -> None:
        self._call(self._after_step)

    def _call(self, callback: _Callback) -> None:
        if callback is not None:
            callback(self.trainer)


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
            tensors[group["lr"]] += len(group.parameters)
        storage.put_scalar("lr", tensors.most_common(1)[0][0], smoothing_hint=False)
        if isinstance(scheduler, flow.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(storage.history("total_loss").latest())
        elif scheduler is not None:
            scheduler.step()


class EvalHook(HookBase):
    """Stores what `eval_function()` returns: None, or a dict of numbers that is the same on every rank.

    Nested names are joined with "/". The last evaluation is part of the last iteration, so it reaches the
    writers and the best checkpoint, and a run that fails is not evaluated.
    """

    def __init__(self, eval_period: int, eval_function: Callable[[], Mapping[str, Any] | None]) -> None:
        self._period, self._evaluate = eval_period, eval_function

    def after_step(self) -> None:
        if not is_due(self.trainer, self._period):
            return
        results = self._evaluate()
        if results is None:
            return
        if not isinstance(results, Mapping):
            raise ConfigError(f"An evaluation must return a dict of numbers or None, not {results!r}.")
        numbers = {}
        for name, value in flatten_results_dict(results).items():
            try:
                numbers[name] = float(value)
            except (TypeError, ValueError):
                raise ConfigError(
                    f"The evaluation result {name!r} is {value!r}; evaluators must return numbers."
                ) from None
        self.trainer.storage.put_evaluation(numbers)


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


class BestCheckpointer(HookBase):
    """Saves `file_prefix` whenever `val_metric` beats its best value. It goes after the `EvalHook`."""

    def __init__(
        self,
        eval_period: int,
        checkpointer: Any,
        val_metric: str,
        mode: str = "max",
        file_prefix: str = "model_best",
    ) -> None:
        if mode not in ("max", "min"):
            raise ConfigError(f'train.evaluation.eval_mode must be "max" or "min", not {mode!r}.')
        self._period, self._checkpointer, self._name = eval_period, checkpointer, file_prefix
        self._metric, self._mode = val_metric, mode
        self._warned = False
        self.best_metric: float | None = None
        self.best_iter: int | None = None

    def after_step(self) -> None:
        value = self._current() if is_due(self.trainer, self._period) else None
        if value is None:
            return
        if not math.isfinite(value):
            logger.warning("%s is %s, so this model does not count as the best.", self._metric, value)
            return
        best = self.best_metric
        if best is None or (value > best if self._mode == "max" else value < best):
            # Before saving, because the checkpoint holds this hook's state.
            self.best_metric, self.best_iter = value, self.trainer.iter
            logger.info("%s=%.6g is the best so far; saving %s.", self._metric, value, self._name)
            self._checkpointer.save(self._name, iteration=self.trainer.iter)

    def _current(self) -> float | None:
        storage = self.trainer.storage
        results = storage.evaluation() or {}
        # With several test sets, a name without one means the first set that has it.
        for name in (self._metric, *(name for name in results if name.partition("/")[2] == self._metric)):
            if name in results:
                return results[name]
        # Another hook may supply the metric, but a training loss must not stand in for a missing result.
        value, iteration = storage.latest().get(self._metric, (None, None))
        if iteration == storage.iter and not (results and storage.smoothing_hints()[self._metric]):
            return value
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s is not saved: train.evaluation.eval_metric is %r, but the evaluation gave %s. "
                "Set eval_metric to a result's name, and eval_mode to max or min.",
                self._name,
                self._metric,
                ", ".join(results) or "no results",
            )
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "mode": self._mode, "best": self.best_metric, "iter": self.best_iter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["metric"], state["mode"]) == (self._metric, self._mode):
            self.best_metric, self.best_iter = state["best"], state["iter"]
        elif state["best"] is not None:
            logger.warning(
                "The best model was chosen by %s %s and is now chosen by %s %s; the next one replaces it.",
                state["mode"],
                state["metric"],
                self._mode,
                self._metric,
            )


class PeriodicCheckpointer(HookBase):
    """Saves every `period` iterations and at the end, and stops the run if a background save has failed."""

    def __init__(
        self,
        checkpointer: Any,
        period: int,
        max_iter: int | None = None,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
    ) -> None:
        self._checkpointer = checkpointer
        self._periodic = checkpoint.PeriodicCheckpointer(
            checkpointer, period and max(period, 0), max_iter, max_to_keep, file_prefix
        )

    def before_train(self) -> None:
        if self._periodic.max_iter is None:
            self._periodic.max_iter = self.trainer.max_iter

    def after_step(self) -> None:
        self._checkpointer.poll()
        self.step(self.trainer.iter)

    def after_train(self) -> None:
        self._checkpointer.wait()

    def step(self, iteration: int) -> None:
        """Save if a checkpoint is due. Every rank must call this."""
        self._periodic.step(iteration)

    def save_now(self, iteration: int) -> None:
        """Save whatever the period. Every rank must call this."""
        self._periodic.save_now(iteration)
