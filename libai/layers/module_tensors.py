"""Tensors that a forward pass leaves on `self`, which whatever reorders or repeats that pass must follow."""

from collections.abc import Iterable
from typing import Any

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


def running_statistics(model: nn.Module) -> list[flow.Tensor]:
    """The buffers that OneFlow's batch and instance norms update in place."""
    norms = (module for module in model.modules() if "running_mean" in private.buffer_table(module))
    return [buffer for norm in norms for buffer in private.buffer_table(norm).values() if buffer is not None]
