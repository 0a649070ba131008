"""This process's place among the ranks of a run, and small exchanges of Python values between them."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from libai.errors import LibaiError
from libai.parallel import shards
from libai.runtime import flow

T = TypeVar("T")


def get_rank() -> int:
    return flow.env.get_rank()


def get_local_rank() -> int:
    return flow.env.get_local_rank()


def get_world_size() -> int:
    return flow.env.get_world_size()


def get_num_nodes() -> int:
    return flow.env.get_node_size()


def ranks_on_this_host() -> range:
    first = get_rank() - get_local_rank()
    return range(first, first + get_world_size() // get_num_nodes())


def is_main_process() -> bool:
    return get_rank() == 0


def is_last_process() -> bool:
    return get_rank() == get_world_size() - 1


def synchronize() -> None:
    if get_world_size() > 1:
        flow.comm.barrier()


def all_gather_array(values: np.ndarray) -> np.ndarray:
    """Stack equally shaped arrays from all ranks, in rank order. Every rank must call it."""
    world = get_world_size()
    if world == 1:
        return values[None]
    placement, shape = flow.placement("cpu", list(range(world))), (world, *values.shape)
    rows = shards.from_local(flow.from_numpy(values[None].copy()), shape, placement, [flow.sbp.split(0)])
    return shards.read_local(rows.to_global(sbp=flow.sbp.broadcast)).copy()


def all_gather_py_object(obj: Any) -> list:
    """Every rank's object, in rank order. Every rank must call it."""
    if get_world_size() == 1:
        return [obj]
    payload = np.frombuffer(pickle.dumps(obj), np.uint8)
    sizes = all_gather_array(np.array([len(payload)], np.int64))[:, 0]
    rows = all_gather_array(np.pad(payload, (0, sizes.max() - len(payload))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def broadcast_py_object(obj: Any, src: int = 0) -> Any:
    return all_gather_py_object(obj if get_rank() == src else None)[src]


def on_each_rank(work: Callable[[], T]) -> list[T]:
    """Run `work` on every rank. Each gets all the results, or else the `LibaiError` of the first that failed."""
    result, failure = None, None
    try:
        result = work()
    except LibaiError as error:
        failure = error
    outcomes = all_gather_py_object((result, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_main(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give every rank its result or its `LibaiError`. Every rank must call this."""
    return on_each_rank(lambda: work() if is_main_process() else None)[0]  # type: ignore[return-value]
