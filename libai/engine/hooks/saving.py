"""Hooks that write checkpoints: the best one, and periodic ones."""

import logging
import math
from typing import Any

from libai import checkpoint
from libai.engine.hooks.base import HookBase, is_due
from libai.errors import ConfigError

logger = logging.getLogger(__name__)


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
        # The first save may be hours away. A checkpointer of the user's own need not be able to rehearse.
        if self.trainer.iter == self.trainer.start_iter and hasattr(self._checkpointer, "rehearse"):
            self._checkpointer.rehearse()
        self.step(self.trainer.iter)

    def after_train(self) -> None:
        self._checkpointer.wait()

    def step(self, iteration: int) -> None:
        """Save if a checkpoint is due. Every rank must call this."""
        self._periodic.step(iteration)

    def save_now(self, iteration: int) -> None:
        """Save whatever the period. Every rank must call this."""
        self._periodic.save_now(iteration)

    def save_once(self, iteration: int) -> None:
        """`save_now`, without waiting for a background save."""
        self._periodic.save_once(iteration)
