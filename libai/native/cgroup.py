"""The limits on memory and CPU time that a container, SLURM or systemd has put on this process's job.

They stand in the process's own control group or in any group above it, under cgroup v1 or v2. `proc` is the
process's folder in /proc.
"""

import contextlib
import functools
import math
import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_SELF = Path("/proc/self")
_UNLIMITED = 1 << 62  # cgroup v1 writes "no limit" as a huge number


class MemoryLimit(NamedTuple):
    total: int
    left: int  # Cached files count as free, since the kernel drops them first.


def memory_limit(proc: Path = _SELF) -> MemoryLimit | None:
    """The limit, in bytes, under which the least is left; None if the job has none."""
    limits = []
    for group in _groups("memory", proc):
        with contextlib.suppress(OSError, ValueError, KeyError):  # This group has no limit.
            use = _table(group / "memory.stat")
            if "hierarchical_memory_limit" in use:  # v1
                total, used = use["hierarchical_memory_limit"], use["total_rss"] + use.get("total_shmem", 0)
            else:
                total, used = int((group / "memory.max").read_text()), use["anon"] + use.get("shmem", 0)
            if total < _UNLIMITED:
                limits.append(MemoryLimit(total, max(0, total - used)))
    return min(limits, key=lambda limit: limit.left, default=None)


def out_of_memory_kills(proc: Path = _SELF) -> int:
    """How many processes of this group the kernel has killed for lack of memory."""
    for group in _groups("memory", proc):
        for name in "memory.events", "memory.oom_control":
            with contextlib.suppress(OSError, ValueError, KeyError):
                return _table(group / name)["oom_kill"]
    return 0


def cpu_quota(proc: Path = _SELF) -> float:
    """How many CPUs' worth of time the job may use. It may see more CPUs than that."""
    quotas = [math.inf]
    for group in _groups("cpu", proc):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):  # v2 writes "no limit" as "max", and v1 as -1.
                allowed, period = map(int, " ".join((group / name).read_text() for name in names).split())
                quotas += [allowed / period] if allowed > 0 else []
    return min(quotas)


def usable_cpus() -> int:
    """How many threads can run at once without being throttled."""
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota())))


def _table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}


@functools.cache
def _groups(controller: str, proc: Path) -> tuple[Path, ...]:
    """The folder of the process's group for `controller`, and of each visible group above it."""
    try:
        memberships, mounts = (os.fsdecode((proc / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return ()
    # A line of v1 lists its controllers. The one line of v2 lists none, and stands for all others.
    entries = [line.split(":", 2) for line in memberships.splitlines()]
    paths = {name: path for _, names, path in entries for name in names.split(",")}
    version_1 = controller in paths
    own = PurePosixPath(paths.get(controller, paths.get("", "/")))
    for line in reversed(mounts.splitlines()):  # A later mount hides an earlier one.
        fields = line.split(" ")
        root, mount_point, kind, options = *map(_unescape, fields[3:5]), fields[-3], fields[-1].split(",")
        holds_controller = kind == "cgroup" and controller in options if version_1 else kind == "cgroup2"
        if holds_controller and own.is_relative_to(root):  # A container may see only its own branch.
            inner = own.relative_to(root)
            return tuple(Path(mount_point, part) for part in (inner, *inner.parents))
    return ()


def _unescape(path: str) -> str:
    """mountinfo writes a space or a backslash in a path as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
