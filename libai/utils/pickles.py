"""Reading other programs' pickles without running code from them.

A pickle can call only what it has looked up by name. Here it finds nothing but the caller's stand-ins.
"""

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any


class RefusedPickleError(ValueError):
    """The pickle names something that is not allowed, or is damaged. The message continues "The file ..."."""


def load_restricted(
    file: IO[bytes], allowed: Mapping[str, Any], persistent_load: Callable[[Any], Any] | None = None
) -> Any:
    """The next pickle in `file`.

    Args:
        allowed: for each dotted name that the pickle may use, the object to give it. The pickle can call these
            objects with any arguments and set their attributes, so they must do nothing but hold data.
        persistent_load: resolves references to data outside the pickle, as in `pickle.Unpickler`.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (dotted := f"{module}.{name}") not in allowed:
                raise RefusedPickleError(
                    f"names {dotted:.200}, and LiBai reads only tensors from a pickle, because loading "
                    "anything else could run code"
                )
            return allowed[dotted]

    unpickler = Unpickler(file)
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
    try:
        return unpickler.load()
    except RefusedPickleError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly any kind
        raise RefusedPickleError(f"is not a whole pickle ({type(error).__name__}: {error!s:.200})") from None
