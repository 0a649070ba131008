"""iopath's interface to local and remote files, under the original LiBai's names. LiBai itself does not use it."""

from typing import Any

from libai.utils.extras import needs_extra

try:
    from iopath.common import file_io
except ImportError as error:
    raise ImportError(f"{__name__} {needs_extra('iopath')}.") from error

from iopath.common.file_io import (
    HTTPURLHandler,
    LazyPath,
    NativePathHandler,
    PathHandler,
    PathManagerFactory,
    file_lock,
    g_pathmgr,
    get_cache_dir,
)

__all__ = [
    "HTTPURLHandler",
    "LazyPath",
    "NativePathHandler",
    "PathHandler",
    "PathManager",
    "PathManagerBase",
    "PathManagerFactory",
    "file_lock",
    "g_pathmgr",
    "get_cache_dir",
]

PathManagerBase = file_io.PathManager


class _SharedManager(file_io.PathManager):
    """Code for the original writes `PathManager.open(...)`, and code for iopath `PathManager().open(...)`."""

    def __call__(self) -> Any:
        return PathManagerBase()


PathManager = _SharedManager()
PathManager.register_handler(HTTPURLHandler())
