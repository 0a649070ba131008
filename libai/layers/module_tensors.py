"""What a forward pass leaves on `self`. Whatever repeats that pass, or interleaves several, must keep track of it."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from libai.data.seeding import borrowed_generators
from libai.runtime import flow, nn, private

Slot = tuple[nn.Module, str]
# An attribute's value, and the tensors that were in it.
Held = dict[Slot, tuple[Any, list[flow.Tensor]]]
_BOOKKEEPING = frozenset(vars(nn.Module()))


def tensors_in(value: Any, depth: int = 8) -> list[flow.Tensor]:
    if isinstance(value, flow.Tensor):
        return [value]
    if depth and (type(value) in (tuple, list) or isinstance(value, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item, depth - 1)]
    return []


def same_tensors(left: list[flow.Tensor], right: list[flow.Tensor]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right, strict=True))


def held_by(modules: Iterable[nn.Module]) -> Held:
    return {
        (module, name): (value, tensors)
        for module in modules
        for name in sorted(vars(module).keys() - _BOOKKEEPING)
        if (tensors := tensors_in(value := vars(module)[name]))
    }


def changes(before: Held, after: Held) -> Held:
    return {
        slot: now
        for slot, now in after.items()
        if slot not in before or not same_tensors(before[slot][1], now[1])
    }


class EarlierState:
    """The attributes and buffers of `modules`, and Python's and NumPy's generators, as they are now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes = {module: _copied(module) for module in modules}
        self._generators = random.getstate(), np.random.get_state()

    @contextlib.contextmanager
    def brought_back(self) -> Iterator[None]:
        """Inside, the modules are as they were. What is changed there is thrown away."""
        present = {module: vars(module) for module in self._attributes}
        with borrowed_generators():
            random.setstate(self._generators[0])
            np.random.set_state(self._generators[1])
            for module, attributes in self._attributes.items():
                object.__setattr__(module, "__dict__", attributes)
            try:
                yield
            finally:
                for module, attributes in present.items():
                    object.__setattr__(module, "__dict__", attributes)


def _copied(module: nn.Module) -> dict[str, Any]:
    """A module's `__dict__`, with copies of whatever a forward pass could change in place."""

    def own(value: Any) -> Any:
        if isinstance(value, flow.Tensor):
            return value if value.requires_grad or isinstance(value, nn.Parameter) else value.clone()
        if value is private.buffer_table(module):
            return type(value)((name, own(buffer)) for name, buffer in value.items())
        return value.copy() if type(value) in (list, dict, set) else value

    return {name: own(value) for name, value in vars(module).items()}


def copied_parts(module: nn.Module) -> list[Any]:
    """Inside `EarlierState.brought_back`, the objects whose changes are thrown away."""
    buffers = private.buffer_table(module)
    values = (*vars(module).values(), *buffers.values())
    return [
        module,
        buffers,
        *(x for x in values if isinstance(x, flow.Tensor) or type(x) in (list, dict, set)),
    ]
