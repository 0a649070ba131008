"""A rank's part of a tensor as plain memory, which files are written from and read into without a copy."""

import ctypes
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from libai import parallel
from libai.checkpoint.boxes import Box, volume, whole
from libai.checkpoint.manifest import DTYPES, MAX_AXES
from libai.errors import CheckpointError
from libai.parallel import shards
from libai.runtime import flow

FLOW_DTYPES = dict(
    F64=flow.float64, F32=flow.float32, F16=flow.float16, BF16=flow.bfloat16,
    I64=flow.int64, I32=flow.int32, I8=flow.int8, U8=flow.uint8, BOOL=flow.bool,
)  # fmt: skip
FLOATS = ("F64", "F32", "F16", "BF16")
_NAMES: dict[Any, str] = {dtype: name for name, dtype in FLOW_DTYPES.items()}
_NUMPY_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "BF16"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dtype_name(key: str, value: Any) -> str:
    """The stored dtype of a tensor or array. What the format cannot hold is refused here."""
    name = (_NUMPY_NAMES if isinstance(value, np.ndarray) else _NAMES).get(value.dtype)
    if name is None:
        raise CheckpointError(f"{key} has the dtype {value.dtype}, which a checkpoint cannot hold.")
    if len(value.shape) > MAX_AXES:
        raise CheckpointError(f"{key} has {len(value.shape)} axes; a checkpoint holds at most {MAX_AXES}.")
    if getattr(value, "is_global", False) and flow.sbp.partial_sum in value.sbp:
        raise CheckpointError(
            f"{key} is a partial sum. Make it broadcast or split with `to_global(sbp=...)`."
        )
    return name


def _view(local: flow.Tensor) -> np.ndarray:
    if local.dtype != flow.bfloat16 and local.device == flow.device("cpu"):
        return local.numpy()
    # `numpy()` would give a copy: in float32, or on this rank's "cpu:N" for a tensor that OneFlow made on "cpu:0".
    # DLPack has the address, as the first field of its struct.
    dtype = DTYPES[_NAMES[local.dtype]]
    capsule = flow.to_dlpack(local)
    address = ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value
    assert address
    strides = [dtype.itemsize * stride for stride in local.stride()]
    span = dtype.itemsize + sum(
        (size - 1) * stride for size, stride in zip(local.shape, strides, strict=True)
    )
    memory: Any = (ctypes.c_char * span).from_address(address)
    memory.owner = capsule
    return np.ndarray(tuple(local.shape), dtype, memory, strides=strides)


class DeviceArray:
    """Indexes a tensor that is not in host memory, moving only the part that is asked for."""

    def __init__(self, local: flow.Tensor) -> None:
        self.local = local

    def __getitem__(self, index: tuple) -> np.ndarray:
        return _view(self.local[index].contiguous().cpu())

    def __setitem__(self, index: tuple, values: np.ndarray) -> None:
        staging = flow.empty(values.shape, dtype=self.local.dtype)
        _view(staging)[...] = values
        self.local[index] = staging.to(self.local.device)
        shards.wait_for_ops()


@dataclass
class Shard:
    """The part `box` of the tensor `key`. `array` is None where only the description is known."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    box: Box
    array: Any = None
    first_replica: bool = True

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return volume(self.box) * self.itemsize


def local_shards(values: Iterable[tuple[str, Any]]) -> list[Shard]:
    """This rank's parts of tensors and arrays, sharing their memory. Queued ops have finished on return."""
    found = []
    for key, value in values:
        dtype, shape = dtype_name(key, value), tuple(value.shape)
        if isinstance(value, np.ndarray):
            found.append(Shard(key, dtype, shape, whole(shape), value, parallel.is_main_process()))
        elif (box := shards.local_slices(value)) is not None:
            local = value.detach() if value.is_local else value.detach().to_local()
            found.append(Shard(key, dtype, shape, box, local, shards.is_first_replica(value)))
    shards.wait_for_ops()
    for shard in found:
        if isinstance(shard.array, flow.Tensor) and shard.nbytes:
            shard.array = _view(shard.array) if shard.array.device.type == "cpu" else DeviceArray(shard.array)
    return found


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Row-major bytes: a view if `array` is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def in_parallel(work: Callable[[Any], None], items: Iterable[Any], most: int = 4) -> None:
    """Copies, reads and checksums all release the interpreter's lock."""
    if (threads := min(most, len(os.sched_getaffinity(0)))) <= 1:
        for item in items:
            work(item)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, items))  # which cancels the rest after an error
