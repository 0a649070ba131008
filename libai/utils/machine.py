"""Facts about this machine and installation, for records, results and bug reports. Imports no OneFlow."""

import hashlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import libai


def cpu_info(field: str) -> str:
    """A line of /proc/cpuinfo, such as "model name" or "flags"."""
    with open("/proc/cpuinfo") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def package_versions(*names: str) -> dict[str, str]:
    """The versions of Python, LiBai, and those of `names` that are installed."""
    found = {
        name: each.version for name in names if (each := next(iter(metadata.distributions(name=name)), None))
    }
    return {"python": platform.python_version(), "libai": libai.__version__, **found}


def git_state(folder: Path) -> dict[str, Any] | None:
    """The commit of the repository that holds `folder`, and a digest of its uncommitted changes."""

    def git(*args: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(folder), *args]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        # Plumbing, so that the user's diff settings do not change the digest.
        changes = git("diff-index", "--patch", "--full-index", "HEAD", "--")
    except (OSError, subprocess.SubprocessError):
        return None
    digest = hashlib.sha256(changes).hexdigest()[:16] if changes else None
    return {"commit": commit, "dirty": bool(changes), "changes": digest}


def checkout_state() -> dict[str, Any] | None:
    """The `git_state` of LiBai itself; None if it was installed from a wheel."""
    checkout = Path(libai.__file__).parents[1]
    return git_state(checkout) if (checkout / ".git").exists() else None
