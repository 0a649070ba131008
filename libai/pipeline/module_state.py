"""Keep interleaved micro-batches from reading each other's tensors off `self`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from libai.errors import ModelError
from libai.layers.module_tensors import Held, changes, held_by, same_tensors, tensors_in
from libai.runtime import nn


class ModuleState:
    """A tensor that a micro-batch assigns to a module is put back whenever that micro-batch goes on.

    A list or dict that they all change in place cannot be taken apart again, and is refused.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name or type(model).__name__ for name, module in model.named_modules()}
        self._written: dict[int, Held] = defaultdict(dict)
        self._now = held_by(self._names)

    def run(self, micro_batch: int, proceed: Callable[[], Any]) -> None:
        for (module, name), (value, tensors) in self._written[micro_batch].items():
            if not same_tensors(tensors_in(value), tensors):
                raise ModelError(
                    f"{self._names[module]}.{name} is a {type(value).__name__} in which forward keeps tensors "
                    "from one pipeline stage to the next, so micro-batches overwrite each other's. Pass the "
                    "tensors as arguments, or assign a new one to the attribute in each forward pass."
                )
            vars(module)[name] = value
            self._now[module, name] = value, tensors
        proceed()
        before, self._now = self._now, held_by(self._names)
        self._written[micro_batch].update(changes(before, self._now))

    def forget(self, micro_batch: int) -> None:
        self._written.pop(micro_batch, None)
