"""Shares this host's cores among its ranks."""

import os
from pathlib import Path

from libai.native.cgroup import usable_cpus


def share(cpus: list[int], ranks: int) -> list[list[int]]:
    """Disjoint runs of `cpus`, one per rank; every rank gets them all if there are too few."""
    if len(cpus) < ranks:
        return [cpus] * ranks
    return [cpus[len(cpus) * rank // ranks : len(cpus) * (rank + 1) // ranks] for rank in range(ranks)]


def allot(ranks: int) -> tuple[str, list[list[int]]]:
    """OMP_NUM_THREADS for every rank, and the CPUs that each may run on."""
    cpus = sorted(os.sched_getaffinity(0), key=_position)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cpus() // ranks))
    if threads.isdecimal() and int(threads) * ranks > len(cpus):
        return threads, [cpus] * ranks  # pinning would crowd a rank's threads onto too few CPUs
    return threads, share(cpus, ranks)


def _position(cpu: int) -> tuple[int, int, int]:
    """Sorts the hardware threads of a core, and the cores of a socket, next to each other."""
    folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return int((folder / "physical_package_id").read_text()), int((folder / "core_id").read_text()), cpu
    except (OSError, ValueError):
        return 0, 0, cpu
