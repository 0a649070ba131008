"""A hook made of plain functions."""

from collections.abc import Callable
from typing import Any

from libai.engine.hooks.base import HookBase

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
