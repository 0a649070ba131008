"""Putting a state dict that rank 0 holds into a model that is spread over all ranks.

A loader subclass converts whole tensors on rank 0. Every rank calls the functions here, and rank 0's dict
decides what happens, so the other ranks may pass None.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from libai import parallel
from libai.checkpoint import boxes
from libai.checkpoint.manifest import DTYPES
from libai.checkpoint.memory import FLOW_DTYPES, as_bytes, dtype_name, local_shards
from libai.checkpoint.weights import names_by_tensor
from libai.parallel import shards
from libai.runtime import flow, private

_BLOCK = 1 << 24  # elements sent at a time, which bounds the memory that sending takes
State = Mapping[str, Any]


class Fit(NamedTuple):
    """How a state dict fits a model."""

    sources: dict[str, str]  # for each of the model's names that can be filled, the state dict's name
    missing: list[str]
    unexpected: list[str]
    mismatched: list[tuple[str, tuple[int, ...], tuple[int, ...]]]  # a name, its shape, the model's shape


def fit(state: State | None, targets: State, prefix: str) -> Fit:
    """Pair the names in `state` with the model's, adding or removing the trunk's `prefix` if they differ in it."""
    own = {name: tuple(value.shape) for name, value in (state or {}).items()}
    shapes = parallel.broadcast_py_object(own)
    renamed = _model_names(shapes, targets, f"{prefix.rstrip('.')}.")
    stored = {ours: theirs for theirs, ours in renamed.items()}
    found = Fit({}, [], [name for name in shapes if renamed.get(name) not in targets], [])
    for tensor, names in names_by_tensor(targets):  # of tied names, one is enough
        name = next((name for name in names if name in stored), None)
        if name is None:
            found.missing.append(names[0])
        elif shapes[stored[name]] != tuple(tensor.shape):
            found.mismatched.append((stored[name], shapes[stored[name]], tuple(tensor.shape)))
        else:
            found.sources[name] = stored[name]
    return found


def _model_names(stored: Collection[str], wanted: Collection[str], prefix: str) -> dict[str, str]:
    has, expects = (any(name.startswith(prefix) for name in names) for names in (stored, wanted))
    if has and not expects:
        # A stored head's tensor must not take the place of the trunk's tensor of the same name.
        return {name: name.removeprefix(prefix) for name in stored if prefix + name not in stored}
    if expects and not has:
        return {name: prefix + name if prefix + name in wanted else name for name in stored}
    return {name: name for name in stored}


def to_global(state: State | None, targets: State, prefix: str) -> dict[str, flow.Tensor]:
    """`state` on every rank. A tensor lies as the model's does, or on rank 0 if the model has no place for it."""
    likes = {theirs: targets[ours] for ours, theirs in fit(state, targets, prefix).sources.items()}
    result = {}
    for name, (shape, dtype, is_global) in _describe(state).items():
        value, like = (state or {}).get(name), likes.get(name)
        if is_global and (like is None or _lies_as(value, like)):
            result[name] = value
            continue
        if like is None:
            result[name] = empty_on_rank0(shape, dtype)
        else:
            result[name] = flow.empty(shape, dtype=like.dtype, placement=like.placement, sbp=like.sbp)
        _copy(result[name], value, is_global)
    return result


def copy_in(state: State | None, targets: State, sources: Mapping[str, str]) -> None:
    """Overwrite the model's tensors in place, so that tied weights stay tied."""
    described = _describe(state)
    for ours, theirs in sources.items():
        _copy(targets[ours], (state or {}).get(theirs), is_global=described[theirs][2])


def empty_on_rank0(shape: tuple[int, ...], dtype: str) -> flow.Tensor:
    placement = flow.placement("cpu", [0])
    return flow.empty(shape, dtype=FLOW_DTYPES[dtype], placement=placement, sbp=flow.sbp.broadcast)


def _describe(state: State | None) -> dict[str, tuple[tuple[int, ...], str, bool]]:
    return parallel.broadcast_py_object(
        {
            name: (tuple(value.shape), dtype_name(name, value), getattr(value, "is_global", False))
            for name, value in (state or {}).items()
        }
    )


def _lies_as(value: Any, like: flow.Tensor) -> bool:
    return like.is_global and (value.placement, value.sbp, value.dtype) == (
        like.placement,
        like.sbp,
        like.dtype,
    )


def _copy(target: flow.Tensor, value: Any, is_global: bool) -> None:
    if is_global and _lies_as(value, target):
        shards.copy_into(target, value.detach())
        return
    if is_global:
        value = parallel.tensor_to_rank0(value.detach(), "cpu", to_local=True)
    dtype = dtype_name("A weight", target)
    source = local_shards([("A weight", value)])[0] if parallel.is_main_process() else None
    own = local_shards([("A weight", target)])
    holders = (
        list(range(parallel.get_world_size())) if target.is_local else target.placement.ranks.ravel().tolist()
    )
    for box in boxes.split(boxes.whole(target.shape), _BLOCK):
        block = (
            None
            if source is None
            else source.array[boxes.within(box, source.box)].astype(DTYPES[dtype], copy=False)
        )
        block = _send(block, boxes.shape_of(box), dtype, holders)
        for shard in own:
            if block is not None and (part := boxes.overlap(box, shard.box)) is not None:
                shard.array[boxes.within(part, shard.box)] = block[boxes.within(part, box)]


def _send(
    block: np.ndarray | None, shape: tuple[int, ...], dtype: str, ranks: list[int]
) -> np.ndarray | None:
    """Rank 0's `block`, on `ranks`. It travels as bytes, since OneFlow cannot send every dtype on a CPU."""
    if ranks == [0]:
        return block
    message = empty_on_rank0((int(np.prod(shape)) * DTYPES[dtype].itemsize,), "U8")
    if block is not None:
        local_shards([("A weight", message)])[0].array[:] = as_bytes(block)
    message = message.to_global(placement=flow.placement("cpu", ranks), sbp=flow.sbp.broadcast)
    if parallel.get_rank() not in ranks:
        private.wait_for_ops()  # or rank 0 would queue a copy of the whole model for the others
        return None
    return shards.read_local(message).view(DTYPES[dtype]).reshape(shape)
