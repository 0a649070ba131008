"""Keep interleaved micro-batches from reading each other's tensors off `self`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from libai.errors import ModelError
from libai.runtime import flow, nn

Slot = tuple[nn.Module, str]
_BOOKKEEPING = frozenset(vars(nn.Module()))


def _tensors(value: Any, depth: int = 3) -> list[flow.Tensor]:
    if isinstance(value, flow.Tensor):
        return [value]
    if depth and isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _tensors(item, depth - 1)]
    return []


class ModuleState:
    """A tensor that a micro-batch assigns to a module is put back whenever that micro-batch goes on.

    A list or dict that they all change in place cannot be taken apart again, and is refused.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name or type(model).__name__ for name, module in model.named_modules()}
        self._written: dict[int, dict[Slot, tuple[Any, list[flow.Tensor]]]] = defaultdict(dict)
        self._now = self._read()

    def _read(self) -> dict[Slot, tuple[Any, list[flow.Tensor]]]:
        return {
            (module, name): (value, tensors)
            for module in self._names
            for name in vars(module).keys() - _BOOKKEEPING
            if (tensors := _tensors(value := vars(module)[name]))
        }

    def run(self, micro_batch: int, proceed: Callable[[], Any]) -> None:
        for (module, name), (value, tensors) in self._written[micro_batch].items():
            if not _same(_tensors(value), tensors):
                raise ModelError(
                    f"{self._names[module]}.{name} is a {type(value).__name__} in which forward keeps tensors "
                    "from one pipeline stage to the next, so micro-batches overwrite each other's. Pass the "
                    "tensors as arguments, or assign a new one to the attribute in each forward pass."
                )
            vars(module)[name] = value
            self._now[module, name] = value, tensors
        proceed()
        before, self._now = self._now, self._read()
        for slot, (value, tensors) in self._now.items():
            if slot not in before or not _same(before[slot][1], tensors):
                self._written[micro_batch][slot] = value, tensors

    def forget(self, micro_batch: int) -> None:
        self._written.pop(micro_batch, None)


def _same(left: list[flow.Tensor], right: list[flow.Tensor]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right, strict=True))
