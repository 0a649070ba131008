"""Between the search, which works on NumPy arrays, and models and callbacks, which take global tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from libai import parallel
from libai.parallel import shards
from libai.runtime import flow

Rows = Sequence[Sequence[int]]


def to_tensor(values: np.ndarray) -> flow.Tensor:
    """A global tensor that is whole on each rank of the first stage. All ranks must hold equal `values`."""
    local = flow.from_numpy(np.array(values, order="C"))
    return shards.from_local(local, values.shape, parallel.get_layer_placement(0), parallel.sbp())


def to_array(values: Any) -> np.ndarray:
    """A new array of a list, an array, or the whole of a tensor. For a global tensor, every rank must call it."""
    if not isinstance(values, flow.Tensor):
        return np.array(values)
    if values.is_floating_point() and values.dtype != flow.float32:
        values = values.to(flow.float32)
    return shards.read_local(values).copy() if parallel.get_world_size() == 1 else parallel.tton(values)


def to_kind_of(values: np.ndarray, like: Any) -> Any:
    """`values` as an array, a local tensor or a global tensor, whichever `like` is."""
    if not isinstance(like, flow.Tensor):
        return values
    if like.is_local:
        return flow.tensor(values, device=like.device)
    whole = [flow.sbp.broadcast] * len(like.sbp)
    return shards.from_local(flow.tensor(values), values.shape, like.placement, whole)


def pad_rows(rows: Rows, left: bool, filler: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows as int64 [rows, longest], and a mask that is False at the padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max())[:: -1 if left else 1] < lengths[:, None]
    ids = np.full(mask.shape, filler, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask


def as_on_rank_zero(values: np.ndarray) -> np.ndarray:
    """Replicas may round differently and clocks differ, and ranks that disagreed on a decision would hang."""
    return parallel.all_gather_array(values)[0]
