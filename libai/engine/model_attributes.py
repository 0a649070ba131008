"""Attributes of a model that change while it trains, such as a counter or an annealed weight, for its checkpoints.

A `state_dict` has only parameters and buffers, so without these a resumed run would differ from an unbroken one.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from libai import parallel
from libai.runtime import flow, nn

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_MOST_ITEMS = 10_000  # a longer list is a table or a log, and would weigh on every checkpoint


class ModelAttributes:
    """Notes the attributes of a newly built `model`. Its state is those that differ from then.

    Numbers, text, and lists and dicts of them are followed, and tensors that the model was built with.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = {name: _frozen(value) for name, value in self._attributes() if _is_state(value)}

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, module in self._model.named_modules():
            yield from (
                (f"{path}.{name}".lstrip("."), x)
                for name, x in vars(module).items()
                if name not in _BOOKKEEPING
            )

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        changed = {}
        for name, value in self._attributes():
            initial = self._initial.get(name)
            if isinstance(value, flow.Tensor):
                if isinstance(initial, np.ndarray) and not np.array_equal(initial, parallel.tton(value)):
                    changed[name] = flow.tensor(parallel.tton(value), dtype=value.dtype)
            elif _is_plain(value) and (isinstance(initial, np.ndarray) or value != initial):
                changed[name] = value
        return changed

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        modules = dict(self._model.named_modules())
        for name, value in state.items():
            path, _, leaf = name.rpartition(".")
            if path not in modules:
                continue  # the model has been edited, which loading its weights reports
            present = vars(modules[path]).get(leaf)
            if isinstance(present, flow.Tensor) and present.is_global and isinstance(value, flow.Tensor):
                value = value.to_global(
                    placement=present.placement, sbp=[flow.sbp.broadcast] * len(present.sbp)
                )
            if type(present) is type(value) is dict:  # in place, since a hook may hold the same dict
                present.clear()
                present.update(value)
            elif type(present) is type(value) is list:
                present[:] = value
            else:
                setattr(modules[path], leaf, value)


def _is_state(value: Any) -> bool:
    return not value.requires_grad if isinstance(value, flow.Tensor) else _is_plain(value)


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and len(value) <= _MOST_ITEMS and all(_is_plain(item, depth - 1) for item in items)
    return isinstance(value, int | float | str | None) and type(value).__module__ in ("builtins", "numpy")


def _frozen(value: Any) -> Any:
    return parallel.tton(value) if isinstance(value, flow.Tensor) else copy.deepcopy(value)
