"""What this rank's CPU kernels have done: operations in matrix products, and time by type of op."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from libai.native.plugin import timing_ops
from libai.parallel.shards import wait_for_ops
from libai.runtime import plugin


class OpTime(NamedTuple):
    calls: int
    seconds: float


def operations_so_far() -> int:
    """Floating-point operations in products, attention's included. 0 without the compiled kernels."""
    return 0 if plugin is None else plugin.libai_operations()


@contextlib.contextmanager
def timing(times: dict[str, OpTime]) -> Iterator[None]:
    """On leaving, adds the ops that were started inside to `times`. Needs the compiled kernels."""
    assert plugin is not None
    wait_for_ops()
    with timing_ops(plugin):
        yield
        wait_for_ops()
    for name, calls, nanoseconds in map(str.split, plugin.libai_take_op_times().decode().splitlines()):
        before = times.get(name, OpTime(0, 0.0))
        times[name] = OpTime(before.calls + int(calls), before.seconds + int(nanoseconds) / 1e9)
