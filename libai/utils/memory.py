"""Memory used and left, so as to say that something will not fit before the kernel kills the process."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import psutil

from libai.errors import ModelError


def available_memory() -> int:
    """Bytes that this host, or the container on it, can still give."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no cgroup, or its limit is "max"
        group = Path("/sys/fs/cgroup")
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        available = min(available, int((group / "memory.max").read_text()) - int(statistics["anon"]))
    return available


def peak_memory() -> int:
    """The most bytes that this process has had resident. `getrusage` would count its parent's too."""
    with open("/proc/self/status", "rb") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(b"VmHWM:")) * 1024


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def require_memory(needs: Mapping[str, int], purpose: str) -> None:
    if sum(needs.values()) > (available := available_memory()):
        listed = " and ".join(f"{size / 2**30:.1f} GiB for {name}" for name, size in needs.items() if size)
        raise ModelError(
            f"{purpose} needs {listed} on this host, which has {available / 2**30:.1f} GiB left "
            f"(this rank holds {psutil.Process().memory_info().rss / 2**30:.1f} GiB so far). Use a smaller model "
            "or eager mode, or split it among ranks and hosts with tensor parallelism, a pipeline or ZeRO 3."
        )
