"""Measure this host's CPU in about a second, inside one process.

The clock is the process's CPU time. So the figures are those of one core, and other work disturbs them little.
"""

import socket
import statistics
import time
from collections.abc import Callable

import psutil

from libai import parallel
from libai.errors import ConfigError
from libai.kernels import precision
from libai.native.cgroup import usable_cpus
from libai.parallel import shards
from libai.parallel.mesh import Mesh
from libai.planner.machine import GIB, Machine
from libai.runtime import flow, gpus
from libai.utils.machine import cpu_info
from libai.utils.memory import available_memory

# A rank that trains has loaded more code than this process, and has its threads, loaders and buffers.
_GROWTH_OF_A_RANK = 60 * 2**20
# An exchange cannot be timed without starting ranks. These two relate it to what can be: on 2 ranks of a Xeon, a
# gather took 0.2 ms and sent 1.05 GB/s, where an op took 14 us and a socket copied 7.4 GB/s.
_LINK_EFFICIENCY = 0.15
_OPS_PER_MESSAGE = 14
_SAMPLES, _SAMPLE_SECONDS = 5, 0.03


def measure_this_host(device_type: str | None = None) -> Machine:
    """Call this before anything large is built, since the size of the process is one of the figures."""
    if device_type != "cpu" and gpus.of_this_host().usable:
        raise ConfigError(
            "This host has GPUs, and only a CPU can be measured. Give --machine a100, or a machine file with your "
            "cards' figures (--machine a100 --save-machine FILE writes one to edit)."
        )
    process, free = psutil.Process().memory_info().rss, available_memory()
    with parallel.using_mesh(Mesh()), flow.no_grad():
        where = dict(placement=parallel.get_layer_placement(0), sbp=parallel.sbp())
        matrix, long, short = (flow.ones(*shape, **where) for shape in ((768, 768), (2**23,), (8,)))

        def tflops() -> float:
            return _rounded(2 * 768**3 / _seconds(lambda: flow.matmul(matrix, matrix)) / 1e12)

        single, half = tflops(), None
        if precision.cpu_choice().bfloat16:
            with precision.mixed_precision(True, "cpu"):
                half = tflops()
        bandwidth = 3 * 4 * 2**23 / _seconds(lambda: long + long)
        op = _seconds(lambda: [short + short for _ in range(200)]) / 200
    return Machine(
        name=f"this host, {usable_cpus()} cores of {cpu_info('model name') or 'a CPU'}",
        device="cpu",
        devices_per_host=usable_cpus(),
        memory_gib=_rounded((free + process) / GIB),
        process_gib=_rounded((process + _GROWTH_OF_A_RANK) / GIB),
        tflops=single,
        half_tflops=half,
        matmul_efficiency=1.0,
        memory_gb_per_s=_rounded(bandwidth / 1e9),
        link_gb_per_s=_rounded(_socket_bytes_per_second() / 1e9),
        link_efficiency=_LINK_EFFICIENCY,
        latency_us=_rounded(_OPS_PER_MESSAGE * op * 1e6),
        op_us=_rounded(op * 1e6),
    )


def _seconds(work: Callable[[], object]) -> float:
    """Linux counts the time of other running threads only at each tick, so a short sample can miss all of theirs."""
    times = []
    for _ in range(_SAMPLES):
        start, end, runs = time.process_time(), time.perf_counter() + _SAMPLE_SECONDS, 0
        while not runs or time.perf_counter() < end:
            work()
            shards.wait_for_ops()
            runs += 1
        times.append((time.process_time() - start) / runs)
    return max(statistics.median(times), 1e-6)


def _socket_bytes_per_second() -> float:
    """Sending and receiving together, since a rank does both in an exchange."""
    block, rounds = bytearray(2**15), 200
    sender, receiver = socket.socketpair()

    def copy() -> None:
        for _ in range(rounds):
            receiver.recv_into(block, sender.send(block), socket.MSG_WAITALL)

    with sender, receiver:
        sender.setblocking(False)  # nobody else would empty a small buffer
        return len(block) * rounds / _seconds(copy)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
