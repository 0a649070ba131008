"""What an optimizer holds: parameters, other optimizers that it wraps, and state."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from libai.runtime import flow
from libai.runtime.optimizers import own_attributes, state_table


def is_optimizer(value: Any) -> bool:
    """Wrappers often do not derive from `Optimizer`, so having its interface is enough."""
    return isinstance(value, flow.optim.Optimizer) or (
        not isinstance(value, type) and hasattr(value, "param_groups") and hasattr(value, "step")
    )


def parameters_of(optimizer: Any) -> list[flow.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parts_of(optimizer: Any) -> dict[str, Any]:
    """The optimizer under the name "", then those that it wraps, each under the path of its attribute."""
    parts: dict[str, Any] = {}

    def visit(path: str, part: Any) -> None:
        if not is_optimizer(part) or any(part is known for known in parts.values()):
            return
        parts[path] = part
        for name, value in own_attributes(part).items():
            name = f"{path}.{name}" if path else name
            visit(name, value)
            if isinstance(value, dict | list | tuple):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(key, str | int):
                        visit(f"{name}.{key}", item)

    visit("", optimizer)
    return parts


def tables_of(part: Any) -> dict[str, dict]:
    """The dicts in which one optimizer may keep state by parameter: OneFlow's own under "", and its attributes."""
    attributes = {name: value for name, value in own_attributes(part).items() if isinstance(value, dict)}
    return {"": state_table(part), **attributes}


def state_tensors(tables: list[dict], parameter: flow.Tensor) -> Iterator[flow.Tensor]:
    """The global tensors that `tables` hold for `parameter`."""
    pending = [table[parameter] for table in tables if parameter in table]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple | deque):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, flow.Tensor) and value.is_global and not value.requires_grad:
            yield value
