"""Matching a module's parameters and buffers with the stored ones."""

import fnmatch
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from libai.checkpoint.manifest import Entry
from libai.checkpoint.memory import FLOATS, dtype_name
from libai.errors import CheckpointError

logger = logging.getLogger(__name__)
_WRAPPER = "module."
_MOST_LISTED = 40


def listed(lines: Iterable[str]) -> str:
    lines = list(lines)
    more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:_MOST_LISTED] + more)


def get_missing_parameters_message(keys: Iterable[str]) -> str:
    return "These parameters or buffers of the model are not in the checkpoint:" + listed(keys)


def get_unexpected_parameters_message(keys: Iterable[str]) -> str:
    return "The checkpoint has these entries, which the model does not use:" + listed(keys)


def unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefix that a wrapper puts before every name."""
    wrapped = all(name.startswith(_WRAPPER) for name in state)
    return {name.removeprefix(_WRAPPER) if wrapped else name: value for name, value in state.items()}


def names_by_tensor(state: Mapping[str, Any]) -> list[tuple[Any, list[str]]]:
    """Each distinct tensor with all its names: more than one if it is tied."""
    groups: dict[int, tuple[Any, list[str]]] = {}
    for name, tensor in state.items():
        groups.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(groups.values())


def misfit(name: str, entry: Entry, tensor: Any) -> str | None:
    """Why `entry` cannot be loaded into `tensor`, if it cannot."""
    dtype = dtype_name(name, tensor)
    if entry.shape != tuple(tensor.shape):
        return f"{name}: {entry.shape} in the checkpoint, {tuple(tensor.shape)} here"
    if entry.dtype != dtype and not (entry.dtype in FLOATS and dtype in FLOATS):
        return f"{name}: {entry.dtype} in the checkpoint, {dtype} here"
    return None


def match_weights(
    state: Mapping[str, Any],
    stored: Mapping[str, str],
    entries: Mapping[str, Entry],
    allow_missing: Sequence[str],
    where: str,
) -> list[tuple[str, Any]]:
    """Pairs of a stored key and the tensor to fill from it. `stored` maps names to keys."""
    pairs, converted = [], []
    refused: list[str] = []
    skipped: list[str] = []
    unused = [name for name in stored if name not in state]
    for tensor, names in names_by_tensor(state):
        found = [name for name in names if name in stored]
        fault = f"{names[0]}: not in the checkpoint"
        if found and not (fault := misfit(found[0], entries[stored[found[0]]], tensor) or ""):
            pairs.append((key := stored[found[0]], tensor))
            unused += [f"{name} (tied to {found[0]} here)" for name in found if stored[name] != key]
            if entries[key].dtype != (dtype := dtype_name(key, tensor)):
                converted.append(f"{found[0]}: {entries[key].dtype} to {dtype}")
        else:
            allowed = any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in allow_missing)
            (skipped if allowed else refused).append(fault)
    if refused or (skipped and not pairs):
        remedy = (
            "To keep their initial values, as for a new head, list them in "
            '`train.checkpointer.allow_missing`, such as ["head.*"].'
            if pairs
            else "Not one weight fits, so it is probably another model's checkpoint."
        )
        hint = f"\n{get_unexpected_parameters_message(unused)}" if unused else ""
        raise CheckpointError(f"{where} does not fit the model:{listed(refused or skipped)}{hint}\n{remedy}")
    if skipped:
        logger.warning(
            "These weights keep their initial values, as allow_missing permits:%s", listed(skipped)
        )
    if converted:
        logger.warning("These weights change their dtype on loading:%s", listed(converted))
    if unused:
        logger.warning("%s", get_unexpected_parameters_message(unused))
    return pairs
