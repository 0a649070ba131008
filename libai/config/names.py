"""From objects to import paths and back, and the keywords that a target takes."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any

from libai.config.nodes import nearest
from libai.errors import ConfigError

# OneFlow defines its optimizers in oneflow.nn.optimizer.*, and documents them here.
_PUBLIC_HOMES = ("oneflow.optim",)


class ConfigImportError(ConfigError, ImportError):
    """A name in a config that cannot be imported."""


def locate(name: str) -> Any:
    """The object that a dotted path such as `oneflow.optim.SGD` names."""
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigImportError(f"{name!r} is not an import path such as package.module.Name.")
    first, *rest = name.split(".")
    found = _import_if_present(first)
    if found is None:
        raise ConfigImportError(
            f"Cannot import {name}: there is no module {first}. "
            "Run from the folder that holds it, or add that folder to PYTHONPATH."
        )
    path = first
    for part in rest:
        parent, parent_path, path = found, path, f"{path}.{part}"
        # A package may export a function under the name of the submodule that defines it.
        shadowed = path in sys.modules and path != name and not inspect.isclass(getattr(parent, part, None))
        if hasattr(parent, part) and not shadowed:
            found = getattr(parent, part)
        elif not isinstance(parent, ModuleType) or (found := _import_if_present(path)) is None:
            close = nearest(part, dir(parent), cutoff=0.6)
            hint = f" Did you mean {parent_path}.{close}?" if close else ""
            raise ConfigImportError(f"Cannot import {name}: {parent_path} has no {part}.{hint}")
    return found


def _import_if_present(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # The module exists, and one of its own imports is broken.
            raise
        return None


def import_path(value: Any) -> str | None:
    """The shortest path that `locate` turns back into `value` in another process, if there is one."""
    for module, name in _candidates(value):
        # The object exists, so its module is loaded; anything else would import code for nothing.
        if module not in sys.modules or module.startswith("__"):
            continue
        try:
            found = locate(f"{module}.{name}")
        except ConfigImportError:
            continue
        # A script may have taken one of OneFlow's functions before `libai.runtime` wrapped it.
        if module.startswith("oneflow") and callable(found) and inspect.unwrap(found) is value:
            return f"{module}.{name}"
        if found is value or (type(found) is type(value) and (found == value) is True):
            return f"{module}.{name}"
    return None


def _candidates(value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Enum):
        module, name = type(value).__module__, f"{type(value).__qualname__}.{value.name}"
    elif inspect.ismethod(value) and inspect.isclass(value.__self__):
        module, name = value.__self__.__module__, f"{value.__self__.__qualname__}.{value.__name__}"
    elif hasattr(value, "__qualname__"):
        module, name = getattr(value, "__module__", None) or "", value.__qualname__
    else:
        # OneFlow's dtypes and SBP constants have no name, but print as their import path.
        if match := re.fullmatch(r"(\w+)\.([\w.]+)", repr(value)):
            yield match[1], match[2]
        return
    parts = module.split(".")
    homes = [".".join(parts[: count + 1]) for count in range(len(parts))]
    for home in sorted([*homes, *_PUBLIC_HOMES], key=lambda home: home.count(".")):
        yield home, name
    if module.startswith(("oneflow", "libai.runtime.")):
        # A function that `libai.runtime` has wrapped is not where its own name says, but under its public name.
        for home in "oneflow", "oneflow.nn.functional", "oneflow.nn.init":
            names = vars(sys.modules[home]).items() if home in sys.modules else ()
            yield from ((home, public) for public, found in names if found is value)
        if tensor := getattr(sys.modules.get("oneflow"), "Tensor", None):
            yield from (
                ("oneflow", f"Tensor.{public}") for public, found in vars(tensor).items() if found is value
            )


def display_name(target: Any) -> str:
    if isinstance(target, str):
        return target
    return import_path(target) or getattr(target, "__qualname__", None) or repr(target)


def parameters(target: Any) -> dict[str, inspect.Parameter]:
    """The keywords that a callable names; empty if it has no signature."""
    try:
        found = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {}
    return {
        name: each
        for name, each in found.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }


def takes_any_keyword(target: Any) -> bool:
    try:
        return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return True
