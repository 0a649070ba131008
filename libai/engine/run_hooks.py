"""Hooks that the default trainer adds for the end of a run: a text sample, and a clean stop."""

import logging
import signal
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from libai import parallel
from libai.engine.hook_base import HookBase
from libai.engine.hooks import PeriodicCheckpointer
from libai.errors import ConfigError, Terminated
from libai.inference.text import stream, without_controls

logger = logging.getLogger(__name__)


class TextSample(HookBase):
    """Logs what the trained model writes after a prompt. `settings` is `train.sample`."""

    def __init__(self, settings: Any, tokenizer: Any, context: int | None) -> None:
        if tokenizer is None:
            raise ConfigError("train.sample needs a `tokenization` section.")
        self._settings, self._tokenizer, self._context = settings, tokenizer, context
        self._pieces: Iterable[str] = ()

    def before_train(self) -> None:
        model, settings = self.trainer.model, self._settings
        if self._context is None and not hasattr(model, "max_positions"):
            raise ConfigError("train.sample needs model.cfg.max_seq_length, or a model with max_positions.")
        # This checks the settings now, so that a bad one does not cost a run. The model runs when it is read.
        self._pieces = stream(
            model,
            self._tokenizer,
            settings.prompt,
            settings.tokens,
            temperature=settings.temperature,
            seed=self.trainer.cfg.train.seed,
            context=self._context,
            stop_ids=(),
            skip_special_tokens=False,
        )

    def after_train(self) -> None:
        if self.trainer.iter == self.trainer.max_iter:
            logger.info("Sample:\n%s", without_controls(self._settings.prompt + "".join(self._pieces)))


class SaveOnTerminate(HookBase):
    """After SIGTERM to any rank, all save at the end of the update and stop."""

    def __init__(self, saver: PeriodicCheckpointer, checkpointer: Any) -> None:
        self._saver, self._checkpointer = saver, checkpointer
        self._asked = threading.Event()
        self._previous: Any = None

    def before_train(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, lambda *_: self._asked.set())

    def after_step(self) -> None:
        asked = parallel.all_gather_array(np.array([self._asked.is_set()], np.int64)).any()
        if asked and self.trainer.iter + 1 < self.trainer.max_iter:
            self._saver.save_now(self.trainer.iter)
            self._checkpointer.wait()
            parallel.synchronize()
            raise Terminated(
                f"Stopped by SIGTERM and saved after iteration {self.trainer.iter}. Go on with --resume."
            )

    def after_train(self) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
