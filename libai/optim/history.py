"""How an optimizer has changed since it was built, and the parameters that join it later.

A resumed run builds its optimizer from the config again, and the config may have been edited. So a checkpoint
holds only what has changed since the start, such as a rate that a hook set, and the config gives all the rest.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from libai.optim.contents import parameters_of, parts_of, tables_of
from libai.optim.state import create_state
from libai.runtime import flow, nn
from libai.runtime.optimizers import LR_FOLLOWS, ParamGroup, options_of, own_attributes, steps_counted
from libai.utils.user_code import is_plain_set

logger = logging.getLogger(__name__)
_ATTRIBUTE = "_libai_history"
_OPAQUE = object()


class History:
    """The optimizer's groups, options and attributes at the start, and which parameters were frozen then.

    Args:
        model: the module whose parameters may be frozen or thawed later.
        rebuild: builds the optimizer again, for the parameters that require gradients at that time. Without it, a
            thawed parameter joins only through `add_param_group`, as in PyTorch.
    """

    def __init__(
        self, optimizer: Any, model: nn.Module | None = None, rebuild: Callable[[], Any] | None = None
    ) -> None:
        self._optimizer, self._rebuild = optimizer, rebuild
        self.updates = 0
        self.first_members = set(parameters_of(optimizer))
        self.first_trainable = {p: p.requires_grad for p in model.parameters()} if model is not None else {}
        parts = parts_of(optimizer)
        self._first_options = [
            (group, {key: _copied(value) for key, value in options_of(group).items()})
            for part in parts.values()
            for group in part.param_groups
        ]
        self._first_attributes = {
            path: {name: _copied(value) for name, value in own_attributes(part).items()}
            for path, part in parts.items()
        }
        self._waiting = [p for p, trains in self.first_trainable.items() if rebuild and not trains]
        setattr(optimizer, _ATTRIBUTE, self)

    def first_options(self, group: Mapping[str, Any]) -> dict[str, Any] | None:
        """The options that `group` was built with, or None if it was added later."""
        return next((options for known, options in self._first_options if known is group), None)

    def first_rate(self, group: Mapping[str, Any]) -> float | None:
        options = self.first_options(group) or {}
        return options.get("initial_lr", options.get("lr"))

    def changed_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return self._changed(self.first_options(group) or {}, options_of(group))

    def changed_attributes(self, path: str, part: Any) -> dict[str, Any]:
        return self._changed(self._first_attributes.get(path, {}), own_attributes(part))

    def _changed(self, first: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `now` that hold plain data, and are new, different, or have tensors, which change in place."""
        return {
            name: value
            for name, value in now.items()
            if self.is_plain(value) and not self.is_same(first.get(name, _OPAQUE), value)
        }

    @staticmethod
    def is_plain(value: Any) -> bool:
        """Whether `value` is made of numbers, strings, arrays and tensors, in lists, tuples, deques, sets and dicts."""
        return _copied(value) is not _OPAQUE

    def is_same(self, first: Any, now: Any) -> bool:
        if isinstance(now, flow.Tensor | np.ndarray) or isinstance(first, flow.Tensor | np.ndarray):
            return first is now and isinstance(now, flow.Tensor) and now in self.first_members
        if isinstance(now, dict) and isinstance(first, dict):
            return self.is_same(list(first.items()), list(now.items()))
        if isinstance(now, list | tuple | deque) and isinstance(first, list | tuple | deque):
            return len(first) == len(now) and all(map(self.is_same, first, now))
        return first == now

    def admit_thawed(self) -> None:
        """Give the optimizer each newly thawed parameter, with the options and state that it would have had."""
        thawed = {p for p in self._waiting if p.requires_grad}
        if not thawed:
            return
        self._waiting = [p for p in self._waiting if p not in thawed]
        thawed -= set(parameters_of(self._optimizer))
        if not thawed or self._rebuild is None:
            return
        twins = parts_of(self._rebuild())
        for path, part in reversed(parts_of(self._optimizer).items()):  # a wrapper may list its parts' groups
            if path in twins:
                self._take_from(twins[path], part, thawed)
        create_state(self._optimizer)
        if left_out := thawed - set(parameters_of(self._optimizer)):
            logger.warning(
                "%d thawed parameters do not train, because the optimizer is built without them.",
                len(left_out),
            )
        else:
            logger.info("%d thawed parameters have joined the optimizer.", len(thawed))

    def _take_from(self, twin: Any, part: Any, thawed: set[flow.Tensor]) -> None:
        for group in twin.param_groups:
            homes = {p: home for home in part.param_groups for p in home["params"]}
            joining = [p for p in group["params"] if p in thawed and p not in homes]
            home = next((homes[p] for p in group["params"] if p in homes), None)
            if home is not None:
                home["params"].extend(joining)
            elif joining:
                group["params"] = joining
                if LR_FOLLOWS not in group:
                    self._follow_a_rate(group)
                part.param_groups.append(group)
        tables = tables_of(part)
        for name, table in tables_of(twin).items():
            tables.get(name, {}).update({p: state for p, state in table.items() if p in thawed})

    def _follow_a_rate(self, group: dict[str, Any]) -> None:
        """The scheduler does not know a new group, whose rate therefore keeps its ratio to a known group's."""
        groups = self._optimizer.param_groups
        rates = {index: rate for index, known in enumerate(groups) if (rate := self.first_rate(known))}
        if rates and "lr" in group:
            leader = next((index for index, rate in rates.items() if rate == group["lr"]), min(rates))
            ratio = group["lr"] / rates[leader]
            if "initial_lr" in groups[leader]:
                group["initial_lr"] = group["lr"]
            group.update({LR_FOLLOWS: [leader, ratio], "lr": groups[leader]["lr"] * ratio})


def history_of(optimizer: Any, model: nn.Module | None = None) -> History:
    """The optimizer's history, which starts now if nobody has started it."""
    return vars(optimizer).get(_ATTRIBUTE) or History(optimizer, model)


def updates_done(optimizer: Any) -> int:
    """How often the optimizer has stepped, also before a resume."""
    return steps_counted(optimizer) or history_of(optimizer).updates


def _copied(value: Any, depth: int = 16) -> Any:
    """A copy of plain data that shares its tensors, or `_OPAQUE` if `value` holds anything else."""
    if value is None or isinstance(value, bool | int | float | str | np.number | np.ndarray | flow.Tensor):
        return value
    if is_plain_set(value):
        return set(value)
    if not depth or not isinstance(value, dict | list | tuple | deque) or isinstance(value, ParamGroup):
        return _OPAQUE
    items = [_copied(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
    if any(item is _OPAQUE for item in items):
        return _OPAQUE
    return dict(items) if isinstance(value, dict) else tuple(items)
