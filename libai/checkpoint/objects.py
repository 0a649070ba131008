"""What is saved of each kind of object, and how it is put back.

Loading has two steps, so that a checkpoint that does not fit or is damaged changes nothing: `Restoration.add`
only finds or allocates the tensors to fill, and `Restoration.apply` hands the state over afterwards.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from libai.checkpoint import tree
from libai.checkpoint.manifest import DTYPES, Manifest
from libai.checkpoint.memory import FLOW_DTYPES
from libai.checkpoint.weights import match_weights, misfit, names_by_tensor, unwrapped
from libai.errors import CheckpointError
from libai.runtime import flow, nn, private
from libai.scheduler import restore_scheduler, scheduler_state

logger = logging.getLogger(__name__)
_SCHEDULERS = private.LRScheduler, flow.optim.lr_scheduler.ReduceLROnPlateau


def kind_of(name: str, obj: Any) -> str:
    if isinstance(obj, nn.Module):
        return "module"
    if isinstance(obj, flow.optim.Optimizer):
        return "optimizer"
    if name == "lr_scheduler" or isinstance(obj, _SCHEDULERS):
        return "scheduler"
    if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
        raise CheckpointError(
            f"{name} is a {type(obj).__name__}, which lacks state_dict() or load_state_dict()."
        )
    return "object"


def _parameters(optimizer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's parameters by name, which unlike their order does not depend on the groups."""
    names: dict[int, str] = {}
    for owner, module in objects.items():
        if isinstance(module, nn.Module):
            for name, tensor in unwrapped(module.state_dict()).items():
                names.setdefault(id(tensor), name if owner == "model" else f"{owner}:{name}")
    return {
        names.get(id(parameter), f"group{i}:{j}"): parameter
        for i, group in enumerate(optimizer.param_groups)
        for j, parameter in enumerate(group.parameters)
    }


def describe(objects: Mapping[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """The manifest's `objects`. Their tensors are added to `tensors`."""
    described: dict[str, dict] = {}
    for name, obj in objects.items():
        saved = described[name] = {"kind": (kind := kind_of(name, obj))}
        if kind == "module":
            saved["weights"] = {}
            for tensor, names in names_by_tensor(unwrapped(obj.state_dict())):
                tensors[key := f"{name}/{names[0]}"] = tensor
                saved["weights"].update(dict.fromkeys(names, key))
        elif kind == "optimizer":
            slots = {
                key: obj._state.get(parameter, {}) for key, parameter in _parameters(obj, objects).items()
            }
            counters = {key: value for key, value in obj._state.items() if isinstance(key, str)}
            saved["class"] = type(obj).__name__
            saved["slots"] = tree.encode(slots, name, tensors)
            saved["state"] = tree.encode(counters, name, tensors)
        else:
            state = scheduler_state(obj) if kind == "scheduler" else obj.state_dict()
            saved["state"] = tree.encode(state, name, tensors)
    return described


class Restoration:
    """The tensors to fill from one checkpoint, and what to do once they are filled."""

    def __init__(
        self, manifest: Manifest, where: str, objects: Mapping[str, Any], allow: Sequence[str]
    ) -> None:
        self.targets: list[tuple[str, Any]] = []
        self._manifest, self._where, self._objects, self._allow_missing = manifest, where, objects, allow
        self._steps: list[Callable[[], Any]] = []
        self._loaded_weights: set[int] = set()

    def add(self, name: str) -> None:
        obj, saved = self._objects[name], self._manifest.objects[name]
        kind = kind_of(name, obj)
        if kind != saved["kind"]:
            raise CheckpointError(
                f"In {self._where}, {name} is of the kind {saved['kind']}; here it is {kind}."
            )
        if kind == "module":
            state, entries = unwrapped(obj.state_dict()), self._manifest.tensors
            pairs = match_weights(state, saved["weights"], entries, self._allow_missing, self._where)
            self.targets += pairs
            self._loaded_weights.update(id(tensor) for _, tensor in pairs)
        elif kind == "optimizer":
            self._add_optimizer(name, obj, saved)
        elif kind == "scheduler":
            state = self.decode(saved["state"])
            self._steps.append(lambda: restore_scheduler(obj, state))
        else:
            present: dict[str, Any] = {}
            if any(key.startswith(name) for key in self._manifest.tensors):
                tree.encode(obj.state_dict(), name, present)
            state = self.decode(saved["state"], present.get)
            self._steps.append(lambda: obj.load_state_dict(state))

    def decode(self, node: Any, like: Callable[[str], Any] = lambda key: None) -> Any:
        """Stored state with new, unfilled tensors, each placed as `like(key)` is if that has its shape."""
        return tree.decode(node, lambda kind, key: self._allocate(kind, key, like(key)))

    def apply(self) -> None:
        for step in self._steps:
            step()

    def _allocate(self, kind: str, key: str, like: Any) -> Any:
        entry = self._manifest.tensors[key]
        if kind == "array":
            value = np.empty(entry.shape, DTYPES[entry.dtype])
        else:
            place: dict[str, Any] = {}
            if isinstance(like, flow.Tensor) and like.is_local:
                place = dict(device=like.device)
            elif isinstance(like, flow.Tensor):
                fits = tuple(like.shape) == entry.shape
                place = dict(
                    placement=like.placement, sbp=[s if fits else flow.sbp.broadcast for s in like.sbp]
                )
            elif kind == "global":
                place = dict(placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)
            value = flow.empty(entry.shape, dtype=FLOW_DTYPES[entry.dtype], **place)
        self.targets.append((key, value))
        return value

    def _add_optimizer(self, name: str, optimizer: Any, saved: dict) -> None:
        if saved["class"] != type(optimizer).__name__:
            raise CheckpointError(
                f"{self._where} was trained with {saved['class']}, and this run uses "
                f"{type(optimizer).__name__}. Resume with the same optimizer, or start a new run from "
                "its weights with `train.load_weight`."
            )
        counters, parameters = self.decode(saved["state"]), _parameters(optimizer, self._objects)
        self._steps.append(lambda: optimizer._state.update(counters))
        for key, parameter in parameters.items():
            # A new head's old moments would be as wrong as its old weights.
            if ":" in key or id(parameter) in self._loaded_weights:
                self._add_slots(
                    optimizer._state.setdefault(parameter, {}), saved["slots"].get(key, {}), parameter
                )
        if new := [key for key in parameters if key not in saved["slots"]]:
            logger.warning(
                "%s has no %s state for %s, which starts afresh.", self._where, name, ", ".join(new)
            )

    def _add_slots(self, slots: dict, saved: dict, parameter: Any) -> None:
        for slot, node in saved.items():
            is_tensor = isinstance(node, dict) and node.get("$") in ("tensor", "global")
            if is_tensor and isinstance(slots.get(slot), flow.Tensor):  # a compiled graph may share it
                if fault := misfit(node["value"], self._manifest.tensors[node["value"]], slots[slot]):
                    raise CheckpointError(f"{self._where} does not fit the optimizer: {fault}.")
                self.targets.append((node["value"], slots[slot]))
            else:
                value = self.decode(node, lambda key: parameter)
                self._steps.append(lambda slot=slot, value=value: slots.update({slot: value}))  # type: ignore[misc]
        # The saving run had not yet made these slots, and OneFlow's optimizers make them as zeros.
        if saved:
            self._steps += [
                v.zero_ for k, v in slots.items() if k not in saved and isinstance(v, flow.Tensor)
            ]
