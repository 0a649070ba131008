"""A digest of what an object holds, to notice when the same source builds it differently.

That happens if a config reads the environment, a file or a random number. Pickle cannot serve here: it refuses
lambdas and local classes, and its bytes differ between processes for equal sets.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

from libai.config.nodes import unresolved

PLAIN = (type(None), bool, int, float, str, bytes)
CONFIG_MODULE = "__config_"  # how the name of every module that a config file runs in begins
_MOST_PARTS, _DEEPEST = 100_000, 30


def state_digest(value: Any) -> str:
    digest, seen, pending = hashlib.sha256(), {}, [(value, 0)]
    for _ in range(_MOST_PARTS):
        if not pending:
            break
        part, depth = pending.pop()
        if type(part) in PLAIN or isinstance(part, Path):
            digest.update(ascii(part).encode())
        elif id(part) not in seen and depth < _DEEPEST:
            seen[id(part)] = part  # The reference keeps a temporary's id from being used again.
            digest.update(getattr(part, "__qualname__", "").encode() if inspect.isroutine(part) else b"")
            digest.update(type(part).__qualname__.encode())
            pending += [(each, depth + 1) for each in _parts(unresolved(part))]
    return digest.hexdigest()[:16]


def _parts(value: Any) -> Iterator[Any]:
    home = type(value).__module__.partition(".")[0]
    if isinstance(value, dict):
        yield from (part for pair in value.items() for part in pair)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(ascii(item) for item in value if type(item) in PLAIN)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        yield from _what_a_function_reads(value)
    elif inspect.isclass(value):
        yield value.__qualname__
        if value.__module__.startswith(CONFIG_MODULE):
            yield from (item for name, item in vars(value).items() if name != "__module__")
    elif home in ("numpy", "oneflow") and hasattr(value, "shape"):
        if not getattr(value, "is_global", False):  # Reading a global tensor would wait for the other ranks.
            array = value.numpy() if home == "oneflow" else value
            yield b"" if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
    elif home not in sys.stdlib_module_names or isinstance(
        value, SimpleNamespace
    ):  # no loggers, files or locks
        yield from (type(value), getattr(value, "__dict__", None))


def _what_a_function_reads(function: Any) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that is not set yet
            continue
    if function.__globals__.get("__name__", "").startswith(CONFIG_MODULE):
        yield from (
            function.__globals__.get(name) for name in _names_in(function.__code__) if name[:2] != "__"
        )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
