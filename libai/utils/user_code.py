"""Tell users' code from the framework's, so that a message can name the line that a user has to change."""

import functools
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from numbers import Number
from pathlib import Path
from types import FrameType
from typing import Any

import libai

_LIBAI = str(Path(libai.__file__).parent) + "/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"
# A user's model may be installed too, so of the installed packages only those that run beneath it are left out.
_BENEATH_MODELS = {"oneflow", "numpy", "omegaconf", "antlr4", "google", "greenlet", "tqdm", "_pytest"}


@functools.cache
def is_users_file(filename: str) -> bool:
    _, installed, inside = filename.rpartition("-packages/")
    if filename.startswith((_LIBAI, "<frozen", "<__array_function__")):
        return False
    return (
        inside.partition("/")[0] not in _BENEATH_MODELS
        if installed
        else not filename.startswith(_STANDARD_LIBRARY)
    )


def is_users_module(name: str) -> bool:
    return name == "__main__" or (
        is_users_file(filename)
        if (filename := getattr(sys.modules.get(name), "__file__", None))
        else name.partition(".")[0] not in {*sys.stdlib_module_names, *_BENEATH_MODELS}
    )


def is_users_callable(value: Any) -> bool:
    """Whether `value` is a function or a callable object of a user's, or a method or property made of one."""
    if isinstance(value, type):  # such as `model_class`, which the constructor calls
        return False
    for wrapper in "fget", "func", "__func__":
        value = getattr(value, wrapper, value)
    if not hasattr(value, "__code__"):
        return is_users_module(type(value).__module__)
    return is_users_file(value.__code__.co_filename)


def describe_line(filename: str, number: int) -> str:
    source = linecache.getline(filename, number).strip()
    return f"{filename}:{number}" + (f" (`{source:.100}`)" if source else "")


def users_line(error: BaseException | None = None) -> str:
    """The innermost line of a user's that is running, or that `error` passed through. Empty if there is none."""
    frames: Iterable[tuple[FrameType, int]] = (
        traceback.walk_stack(sys._getframe())
        if error is None
        else reversed([*traceback.walk_tb(error.__traceback__)])
    )
    lines = (describe_line(f.f_code.co_filename, n) for f, n in frames if is_users_file(f.f_code.co_filename))
    return next(lines, "")


def is_plain_set(value: Any) -> bool:
    """Whether `value` is a set of numbers and strings, which a checkpoint can hold in a fixed order."""
    return isinstance(value, set) and all(isinstance(item, Number | str) for item in value)
