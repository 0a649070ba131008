"""What every part of LiBai needs to know about files."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Where compiled kernels, token files and downloads are kept."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "libai"
    return Path(os.path.expanduser(os.environ.get("LIBAI_CACHE") or shared)).absolute()
