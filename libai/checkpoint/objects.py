"""What is saved of each kind of object, and how it is put back.

Loading has two steps, so that a checkpoint that does not fit or is damaged changes nothing: `Restoration.add`
only finds or allocates the tensors to fill, and `Restoration.apply` hands the state over afterwards.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from libai import parallel
from libai.checkpoint import tree
from libai.checkpoint.base_weights import describe_base
from libai.checkpoint.manifest import DTYPES, Manifest
from libai.checkpoint.memory import FLOW_DTYPES
from libai.checkpoint.model_attributes import ModelAttributes
from libai.checkpoint.optimizers import OptimizerRestoration, describe_optimizer
from libai.checkpoint.weights import match_weights, names_by_tensor, unwrapped
from libai.errors import CheckpointError
from libai.optim.contents import is_optimizer
from libai.runtime import flow, nn, private
from libai.scheduler import restore_scheduler, scheduler_state
from libai.utils.user_code import is_users_module

_SCHEDULERS = private.LRScheduler, flow.optim.lr_scheduler.ReduceLROnPlateau
# Given a stored tensor's kind and key, a tensor that the loaded one should lie like, or None.
Like = Callable[[str, str], Any]


def kind_of(name: str, obj: Any) -> str:
    if isinstance(obj, nn.Module):
        return "module"
    if is_optimizer(obj):
        return "optimizer"
    if name == "lr_scheduler" or isinstance(obj, _SCHEDULERS):
        return "scheduler"
    if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
        raise CheckpointError(
            f"{name} is a {type(obj).__name__}, which lacks state_dict() or load_state_dict()."
        )
    return "object"


def describe(objects: Mapping[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """The manifest's `objects`. Their tensors are added to `tensors`."""
    described: dict[str, dict] = {}
    for name, obj in objects.items():
        saved = described[name] = {"kind": (kind := kind_of(name, obj))}
        if kind == "module":
            saved["weights"], saved["buffers"] = {}, [name for name, _ in obj.named_buffers()]
            saved.update(describe_base(obj) if name == "model" else {})
            for tensor, names in names_by_tensor(_without_base(obj, saved)):
                tensors[key := f"{name}/{names[0]}"] = tensor
                saved["weights"].update(dict.fromkeys(names, key))
        else:
            saved.update(_describe_state(name, kind, objects, tensors))
    return described


def _describe_state(
    name: str, kind: str, objects: Mapping[str, Any], tensors: dict[str, Any]
) -> dict[str, Any]:
    if kind == "optimizer":
        return describe_optimizer(name, objects, tensors)
    state = scheduler_state(objects[name]) if kind == "scheduler" else objects[name].state_dict()
    return {"state": tree.encode(state, name, tensors)}


def require_savable(objects: Mapping[str, Any]) -> None:
    """Raise the `CheckpointError` that a save would, if some state is of a type that cannot be stored."""
    refusals = []  # raised only at the end, since the other ranks may wait in a later object's `state_dict`
    for name, obj in objects.items():
        try:
            if (kind := kind_of(name, obj)) != "module":
                _describe_state(name, kind, objects, {})
        except CheckpointError as refusal:
            refusals.append(refusal)
        except Exception:
            continue  # a user's `state_dict` may need what only a later update makes
    if refusals:
        raise refusals[0]


def _without_base(module: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: x for name, x in unwrapped(module.state_dict()).items() if name not in saved.get("base", ())
    }


class Restoration:
    """The tensors to fill from one checkpoint, and what to do once they are filled."""

    def __init__(
        self, manifest: Manifest, where: str, objects: Mapping[str, Any], allow: Sequence[str]
    ) -> None:
        self.targets: list[tuple[str, Any]] = []
        self.where, self.objects, self.entries = where, objects, manifest.tensors
        self.loaded_weights: set[int] = set()
        self._saved, self._allow_missing = manifest.objects, allow
        self._steps: list[Callable[[], Any]] = []

    def add(self, name: str) -> None:
        obj, saved = self.objects[name], self._saved[name]
        kind = kind_of(name, obj)
        if saved["kind"] == "object" and kind == "optimizer" and not isinstance(obj, flow.optim.Optimizer):
            kind = "object"  # format version 1 saved a wrapper that is not an Optimizer by its `state_dict` alone
        if kind != saved["kind"]:
            raise CheckpointError(
                f"In {self.where}, {name} is of the kind {saved['kind']}; here it is {kind}."
            )
        if kind == "module":
            state = {**_without_base(obj, saved), **self._buffers_made_in_training(obj, saved)}
            pairs = match_weights(state, saved["weights"], self.entries, self._allow_missing, self.where)
            self.targets += pairs
            self.loaded_weights.update(id(tensor) for _, tensor in pairs)
        elif kind == "optimizer":
            # First, since a scheduler's state is about the optimizer's groups, and some may have to be added.
            self._steps.insert(0, OptimizerRestoration(self, name, saved).apply)
        elif kind == "scheduler":
            state = self.decode(saved["state"])
            self._steps.append(lambda: restore_scheduler(obj, state))
        else:
            present: dict[str, Any] = {}
            if any(key.startswith(name) for key in self.entries):
                tree.encode(obj.state_dict(), name, present)
            state = self.decode(saved["state"], self.lying_like_a_parameter(present))
            self._steps.append(lambda: obj.load_state_dict(state))

    def add_model_attributes(self) -> None:
        """What a trainer saw change on the model, such as an annealed scale, without the rest of its state."""
        state = self._saved.get("trainer", {}).get("state")
        changed = self.decode(state.get("model_attributes", {})) if isinstance(state, dict) else {}
        # Whether a layer is in training mode is for the caller to say.
        kept = {name: value for name, value in changed.items() if name.rpartition(".")[2] != "training"}
        if kept:
            self._steps.append(lambda: ModelAttributes(self.objects["model"]).load_state_dict(kept))

    def _buffers_made_in_training(self, model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A user's `forward` may register a buffer when it first runs, so that a newly built model lacks it."""
        modules, made = dict(model.named_modules()), {}
        for name in saved.get("buffers", ()):
            path, _, leaf = name.rpartition(".")
            owner = modules.get(path)
            is_users = owner is not None and is_users_module(type(owner).__module__)
            if is_users and name in saved["weights"] and getattr(owner, leaf, None) is None:
                made[name] = buffer = self._on_first_stage(saved["weights"][name])
                self._steps.append(functools.partial(owner.register_buffer, leaf, buffer))  # type: ignore[union-attr]
        return made

    def _on_first_stage(self, key: str) -> flow.Tensor:
        entry, place = self.entries[key], dict(placement=parallel.get_stage_placement(0), sbp=parallel.sbp())
        return flow.empty(entry.shape, dtype=FLOW_DTYPES[entry.dtype], **place)

    def lying_like_a_parameter(self, present: Mapping[str, Any] | None = None) -> Like:
        """Places tensors whose owner does not have them yet, such as a hook's average of the weights.

        A checkpoint does not record layouts. So a tensor lies like the `present` one under its key; or else like
        the parameter that its key names; or else like the model's next parameter of its shape.
        """
        by_shape: dict[tuple, dict[str, Any]] = {}
        for name, parameter in self.objects["model"].named_parameters():
            by_shape.setdefault(tuple(parameter.shape), {})[name] = parameter
        turns = {shape: itertools.cycle(named.values()) for shape, named in by_shape.items()}

        def like(kind: str, key: str) -> Any:
            shape = self.entries[key].shape
            if present and key in present:
                return present[key]
            if kind != "global" or shape not in by_shape:
                return None
            named = [name for name in by_shape[shape] if name in key]
            parameter = by_shape[shape][max(named, key=len)] if named else next(turns[shape])
            return parameter if parameter.is_global else None

        return like

    def decode(self, node: Any, like: Like = lambda kind, key: None, sbp: list | None = None) -> Any:
        """Stored state with new, unfilled tensors. One of the shape of its `like` takes `sbp`, or else that one's."""
        return tree.decode(node, lambda kind, key: self._allocate(kind, key, like(kind, key), sbp))

    def apply(self) -> None:
        for step in self._steps:
            step()

    def _allocate(self, kind: str, key: str, like: Any, sbp: list | None) -> Any:
        entry = self.entries[key]
        if kind == "array":
            value = np.empty(entry.shape, DTYPES[entry.dtype])
        else:
            place: dict[str, Any] = dict(device=flow.device("cpu"))
            if isinstance(like, flow.Tensor) and like.is_local:
                place = dict(device=like.device)
            elif isinstance(like, flow.Tensor):
                fits = tuple(like.shape) == entry.shape and flow.sbp.partial_sum not in like.sbp
                whole = [flow.sbp.broadcast] * len(like.sbp)
                place = dict(placement=like.placement, sbp=(sbp or like.sbp) if fits else whole)
            elif kind == "global" and parallel.get_mesh().pipeline_parallel_size == 1:
                place = dict(placement=parallel.get_stage_placement(0), sbp=parallel.sbp())
            elif kind == "global":
                place = dict(placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)
            value = flow.empty(entry.shape, dtype=FLOW_DTYPES[entry.dtype], **place)
        self.targets.append((key, value))
        return value
