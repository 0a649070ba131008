"""TCP ports of this host."""

import contextlib
import socket
from collections.abc import Iterator

from libai.errors import ConfigError
from libai.launch.settings import LOOPBACK


def unavailable(port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"PORT={port} cannot be used: {error.strerror}. "
        "Choose another PORT; on one host, leave it unset to get a free one."
    )


@contextlib.contextmanager
def reserved(address: str, port: int) -> Iterator[int]:
    """Hold `port` (0 for any free one) for rank 0, so that no other program is handed it meanwhile.

    A socket that is bound with SO_REUSEADDR and does not listen lets OneFlow bind beside it. It would let
    a second launcher do so too, which the name in the abstract socket namespace prevents.
    """
    with socket.socket() as holder, socket.socket(socket.AF_UNIX) as claim:
        try:
            # A named port may still have connections of the last run in TIME_WAIT.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
            holder.bind((address, port))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            port = holder.getsockname()[1]
            claim.bind(f"\0libai-port-{port}")
        except OSError as error:
            raise unavailable(port, error) from None
        yield port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0
