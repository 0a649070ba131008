"""Giving a hook its saved state back, which takes more care when that state holds tensors."""

import contextlib
from collections.abc import Callable
from typing import Any

from libai import parallel
from libai.checkpoint import tree
from libai.parallel.mixed_operands import comparing_local_tensors_afterwards

_EVENTS = "before_train", "before_step", "after_step", "after_train"


def restore_hook(hook: Any, state: dict[str, Any]) -> None:
    """Call this before the hook's `before_train`."""
    tensors: dict[str, Any] = {}
    tree.encode(state, "", tensors)
    if not tensors:
        hook.load_state_dict(state)
        return

    # A hook first meets the model in `before_train`, so that is where it often creates its tensors. Before then it
    # may have nothing to load into, and afterwards it may have replaced what it loaded. So it loads at both times.
    with contextlib.suppress(AttributeError, KeyError, IndexError, TypeError):
        hook.load_state_dict(state)
    start = hook.before_train

    def before_train() -> None:
        hook.before_train = start
        start()
        hook.load_state_dict(state)

    hook.before_train = before_train
    if parallel.get_mesh().pipeline_parallel_size > 1:
        # A checkpoint does not say which stage a tensor belongs on, and loading can only guess by name and shape.
        for event in _EVENTS:
            setattr(hook, event, _across_stages(getattr(hook, event)))


def _across_stages(method: Callable[[], None]) -> Callable[[], None]:
    def call() -> None:
        with comparing_local_tensors_afterwards():
            method()

    return call
