"""What a checkpoint holds of an optimizer, and how it is put back.

Parameters go by their names in the model, which unlike their order do not depend on the groups. Inside saved state,
the string "$parameter:<name>" stands for a parameter, "$id:<name>" for its `id()`, and "$same:<key>" for a tensor
that the checkpoint has already, so that a `state_dict()` which repeats the state does not double the size.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from libai.checkpoint import tree
from libai.checkpoint.weights import misfit, unwrapped
from libai.errors import CheckpointError
from libai.optim.contents import parameters_of, parts_of
from libai.optim.history import History, history_of
from libai.optim.state import update_sbp
from libai.runtime import flow, nn
from libai.runtime.optimizers import ParamGroup, options_of, own_attributes, state_table
from libai.utils.user_code import is_plain_set

if TYPE_CHECKING:
    from libai.checkpoint.objects import Restoration

logger = logging.getLogger(__name__)
_WHOLE_STATE = "$value"  # the one slot of a parameter whose state is not a dict


def _names(optimizer: Any, objects: Mapping[str, Any]) -> dict[flow.Tensor, str]:
    """The names of the modules' parameters, and of those that only the optimizer has."""
    names: dict[flow.Tensor, str] = {}
    for owner, module in objects.items():
        if isinstance(module, nn.Module):
            for name, tensor in unwrapped(module.state_dict()).items():
                names.setdefault(tensor, name if owner == "model" else f"{owner}:{name}")
    for part in parts_of(optimizer).values():
        for i, group in enumerate(part.param_groups):
            for j, parameter in enumerate(group["params"]):
                names.setdefault(parameter, f"group{i}:{j}")
    return names


def _mapped(function: Callable[[Any], Any], value: Any, depth: int = tree.MAX_DEPTH) -> Any:
    """`value` with `function` applied to every key and leaf."""
    if depth and isinstance(value, Mapping):
        items = {_mapped(function, k, depth - 1): _mapped(function, v, depth - 1) for k, v in value.items()}
        return tree.with_default(items, tree.default_of(value))
    if depth and isinstance(value, list | tuple):
        listed = [_mapped(function, item, depth - 1) for item in value]
        return listed if isinstance(value, list) else tuple(listed)
    if depth and isinstance(value, deque):
        return deque((_mapped(function, item, depth - 1) for item in value), value.maxlen)
    if is_plain_set(value):  # it may hold the `id()` of parameters
        return set(map(function, value))
    return function(value)


def _has_own_state_dict(optimizer: Any) -> bool:
    method = getattr(type(optimizer), "state_dict", flow.optim.Optimizer.state_dict)
    return method is not flow.optim.Optimizer.state_dict and hasattr(optimizer, "load_state_dict")


def _groups_with_owners(optimizer: Any) -> list[tuple[Any, list[str]]]:
    """Each group once, with the paths of the optimizers that list it. A wrapper often shares its groups."""
    groups: dict[int, tuple[Any, list[str]]] = {}
    for path, part in parts_of(optimizer).items():
        for group in part.param_groups:
            groups.setdefault(id(group), (group, []))[1].append(path)
    return list(groups.values())


def describe_optimizer(name: str, objects: Mapping[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """The manifest's entry for the optimizer `objects[name]`. Its tensors are added to `tensors`."""
    optimizer = objects[name]
    history, names = history_of(optimizer), _names(optimizer, objects)
    by_id = {id(parameter): text for parameter, text in names.items()}

    def encode(value: Any, path: str) -> Any:
        keys = {id(tensor): key for key, tensor in tensors.items()}

        def reference(leaf: Any) -> Any:
            if id(leaf) in by_id:
                return f"$parameter:{by_id[id(leaf)]}"
            if type(leaf) is int and leaf in by_id:
                return f"$id:{by_id[leaf]}"
            return f"$same:{keys[id(leaf)]}" if id(leaf) in keys else leaf

        return tree.encode(_mapped(reference, value), path, tensors)

    parts = {}
    for path, part in parts_of(optimizer).items():
        table, where = state_table(part), f"{name}/{path}" if path else name
        states = {names[p]: table.get(p, {}) for p in parameters_of(part)}
        slots = {
            key: state if isinstance(state, dict) else {_WHOLE_STATE: state} for key, state in states.items()
        }
        parts[path] = {
            "slots": encode(slots, where),
            "state": encode(
                {key: value for key, value in table.items() if not isinstance(key, flow.Tensor)}, where
            ),
            "attributes": encode(history.changed_attributes(path, part), where),
        }
    changes = {
        "updates": history.updates,
        "trainable": {
            names[p]: p.requires_grad
            for p, first in history.first_trainable.items()
            if p.requires_grad != first and p in names
        },
        "groups": [
            record
            for group, owners in _groups_with_owners(optimizer)
            if (record := _describe_group(group, owners, history, names))["now"] or record["joined"]
        ],
    }
    described = {"class": type(optimizer).__name__, **parts.pop(""), "wrapped": parts}
    described["changes"] = encode(changes, f"{name}/changes")
    if _has_own_state_dict(optimizer):
        described["own"] = encode(optimizer.state_dict(), f"{name}/own")
    return described


def _describe_group(
    group: Any, owners: list[str], history: History, names: Mapping[Any, str]
) -> dict[str, Any]:
    first, now = history.first_options(group), history.changed_options(group)
    if first is not None and "initial_lr" in group:
        # A scheduler sets this group's rate, and the scheduler's own state says if a hook has changed it.
        now = {key: value for key, value in now.items() if key not in ("lr", "initial_lr")}
    return {
        "owners": owners,
        "params": [names[p] for p in group["params"] if p in history.first_members],
        "joined": [names[p] for p in group["params"] if p not in history.first_members],
        "first": {key: first[key] for key in now if key in first and history.is_plain(first[key])}
        if first
        else {},
        "now": now,
    }


class OptimizerRestoration:
    """Building one allocates the tensors to fill, and changes nothing. `apply` hands them to the optimizer."""

    def __init__(self, restoration: "Restoration", name: str, saved: Mapping[str, Any]) -> None:
        self._restoration, self._optimizer = restoration, restoration.objects[name]
        if saved["class"] != type(self._optimizer).__name__:
            raise CheckpointError(
                f"{restoration.where} was trained with {saved['class']}, and this run uses "
                f"{type(self._optimizer).__name__}. Resume with the same optimizer, or start a new run from "
                "its weights with `train.load_weight`."
            )
        self._history = history_of(self._optimizer)
        self._parameters = {text: p for p, text in _names(self._optimizer, restoration.objects).items()}
        self._changes = restoration.decode(saved.get("changes", {}))
        joined = [key for group in self._changes.get("groups", ()) for key in group["joined"]]
        self._members = {*parameters_of(self._optimizer), *self._found(joined)}
        self._parts: list[tuple[Any, dict, dict, dict]] = []
        saved_parts = {"": saved, **saved.get("wrapped", {})}
        for path, part in parts_of(self._optimizer).items():
            if path in saved_parts:
                self._add_part(part, saved_parts[path], f"{name}/{path}" if path else name)
        self._own = (
            [restoration.decode(saved["own"], restoration.lying_like_a_parameter())] if "own" in saved else []
        )
        stored = {key for part in saved_parts.values() for key in part["slots"]}
        if new := [key for key, p in self._parameters.items() if p in self._members and key not in stored]:
            logger.warning(
                "%s has no %s state for %s, which starts afresh.", restoration.where, name, ", ".join(new)
            )

    def _found(self, names: list[str]) -> list[flow.Tensor]:
        return [self._parameters[name] for name in names if name in self._parameters]

    def _add_part(self, part: Any, saved: Mapping[str, Any], where: str) -> None:
        restoration, states = self._restoration, {}
        for key, slots in saved["slots"].items():
            parameter = self._parameters.get(key)
            # A new head's old moments would be as wrong as its old weights.
            if parameter in self._members and (":" in key or id(parameter) in restoration.loaded_weights):
                states[parameter] = self._allocate_slots(parameter, slots, state_table(part).get(parameter))
        present: dict[str, Any] = {}
        for name, value in own_attributes(part).items():
            if name in saved.get("attributes", {}) and self._history.is_plain(value):
                tree.encode(value, f"{where}/{name}", present)
        attributes = restoration.decode(
            saved.get("attributes", {}), restoration.lying_like_a_parameter(present)
        )
        self._parts.append((part, states, restoration.decode(saved["state"]), attributes))

    def _allocate_slots(self, parameter: flow.Tensor, saved: Any, present: Any) -> dict[Any, Any]:
        """Tensors that the optimizer has already are filled in place, so that no state is held twice."""
        restoration, slots = self._restoration, {}
        present = present if isinstance(present, dict) else {}
        sbp = update_sbp(parameter) if parameter.is_global else None

        def decode(node: Any) -> Any:
            return restoration.decode(
                node, lambda kind, key: parameter if kind == "global" or not sbp else None, sbp
            )

        if "$" in saved:  # the state's keys are not all strings
            return decode(saved)
        for slot, node in saved.items():
            key = node["value"] if isinstance(node, dict) and node.get("$") in ("tensor", "global") else None
            if (
                key
                and isinstance(old := present.get(slot), flow.Tensor)
                and not misfit(key, restoration.entries[key], old)
            ):
                restoration.targets.append((key, old))
                slots[slot] = old
            else:
                slots[slot] = decode(node)
        return slots

    def apply(self) -> None:
        filled = dict(self._restoration.targets)

        def resolve(leaf: Any) -> Any:
            kind, _, key = leaf.partition(":") if isinstance(leaf, str) else ("", "", "")
            if kind in ("$parameter", "$id") and key in self._parameters:
                return self._parameters[key] if kind == "$parameter" else id(self._parameters[key])
            return filled.get(key) if kind == "$same" else leaf

        changes = _mapped(resolve, self._changes)
        self._history.updates = changes.get("updates", 0)
        for key, trains in changes.get("trainable", {}).items():
            for parameter in self._found([key]):
                parameter.requires_grad = trains
        for record in changes.get("groups", ()):
            self._restore_group(record)
        for own in self._own:
            options = [(group, options_of(group)) for group, _ in _groups_with_owners(self._optimizer)]
            self._optimizer.load_state_dict(_mapped(resolve, own))
            for group, wanted in options:  # `load_state_dict` may have brought back the old config's
                group.update(wanted)
        for part, *saved in self._parts:
            _restore_part(part, *(_mapped(resolve, value) for value in saved))

    def _restore_group(self, record: Mapping[str, Any]) -> None:
        members, joined = set(self._found(record["params"])), self._found(record["joined"])
        parts = [part for path, part in parts_of(self._optimizer).items() if path in record["owners"]]
        groups = {id(group): group for part in parts for group in part.param_groups}.values()
        homes = [group for group in groups if not members.union(joined).isdisjoint(group["params"])]
        present = {parameter for group in groups for parameter in group["params"]}
        missing = [parameter for parameter in joined if parameter not in present]
        for group in homes:
            self._restore_options(group, record["first"], record["now"], added=not record["params"])
        if homes:
            homes[0]["params"].extend(missing)
        elif missing and not record["params"]:
            added = ParamGroup({**record["now"], "params": missing}, {})
            added.restored = True
            for part in reversed(parts):
                if not any(group is added for group in part.param_groups):
                    part.param_groups.append(added)

    def _restore_options(
        self, group: Any, first: Mapping[str, Any], now: Mapping[str, Any], added: bool
    ) -> None:
        configured = self._history.first_options(group)
        if added and configured is not None:
            return  # the config now trains these parameters from the start, and so gives their options
        for key, value in now.items():
            if key not in first or self._history.is_same(first[key], (configured or first).get(key)):
                group[key] = value
            else:
                logger.warning(
                    "The run had changed the optimizer's %s from %s to %s. The config now says %s, which is used.",
                    key,
                    first[key],
                    value,
                    group.get(key),
                )


def _restore_part(part: Any, states: dict, counters: dict, attributes: dict) -> None:
    table = state_table(part)
    table.update(counters)
    for parameter, slots in states.items():
        if _WHOLE_STATE in slots or not isinstance(table.setdefault(parameter, {}), dict):
            table[parameter] = slots.get(_WHOLE_STATE, slots)
            continue
        # The saving run had not yet made these slots, and OneFlow's optimizers make them as zeros.
        for slot, value in table[parameter].items() if slots else ():
            if slot not in slots and isinstance(value, flow.Tensor):
                value.zero_()
        table[parameter].update(slots)
    for name, value in attributes.items():
        present = vars(part).get(name)
        if isinstance(present, dict) and isinstance(value, dict):  # in place, so that a defaultdict stays one
            present.clear()
            present.update(value)
        else:
            setattr(part, name, value)
