"""What this rank's CPU kernels have done: operations in matrix products, and time by type of op."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from libai.native.plugin import timing_ops
from libai.runtime import flow, plugin


class OpTime(NamedTuple):
    calls: int
    seconds: float


def operations_so_far() -> int | None:
    """Floating-point operations in products, attention's included. None without the compiled kernels."""
    return None if plugin is None else plugin.libai_operations()


@contextlib.contextmanager
def op_times() -> Iterator[dict[str, OpTime]]:
    """Times the ops that are started inside. The dict is filled on leaving. Needs the compiled kernels."""
    assert plugin is not None
    times: dict[str, OpTime] = {}
    flow._oneflow_internal.eager.Sync()
    with timing_ops(plugin):
        yield times
        flow._oneflow_internal.eager.Sync()
    for name, calls, nanoseconds in map(str.split, plugin.libai_take_op_times().decode().splitlines()):
        times[name] = OpTime(int(calls), int(nanoseconds) / 1e9)
