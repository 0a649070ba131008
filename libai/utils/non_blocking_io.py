"""iopath's writers that run in a thread, which `PathManager.opena` returns. LiBai itself does not use them."""

from libai.utils.extras import needs_extra

try:
    from iopath.common.non_blocking_io import (
        NonBlockingBufferedIO,
        NonBlockingIO,
        NonBlockingIOManager,
        PathData,
    )
except ImportError as error:
    raise ImportError(f"{__name__} {needs_extra('iopath')}.") from error

__all__ = ["NonBlockingBufferedIO", "NonBlockingIO", "NonBlockingIOManager", "PathData"]
