"""Build the objects that lazy calls describe."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, TupleConfig

from libai.config.names import (
    ConfigImportError,
    display_name,
    import_path,
    locate,
    parameters,
    takes_any_keyword,
)
from libai.config.nodes import as_config, config_errors, is_call, join, key_of, list_like, nearest
from libai.config.override_values import spells_number_or_boolean
from libai.errors import ConfigError


def instantiate(cfg: Any, /, **kwargs: Any) -> Any:
    """Call `cfg._target_` with the other keys and `kwargs`, building nested lazy calls first.

    `_recursive_=False`, as a key or a keyword, passes the children on unbuilt. Lists and tuples are built
    item by item. A mapping without a target, like any other value, comes back as it is.
    """
    if isinstance(cfg, ListConfig | TupleConfig) or type(cfg) in (list, tuple):
        with config_errors():
            items = list(cfg)
        built = [instantiate(item, **kwargs) for item in items]
        if isinstance(cfg, ListConfig):
            return list_like(cfg, built)
        return built if isinstance(cfg, list) else tuple(built)
    if not isinstance(cfg, Mapping):
        return cfg
    if not is_call(cfg) and "_target_" not in kwargs:
        kwargs.pop("_recursive_", None)
        return _merged(cfg, kwargs) if kwargs else cfg

    with config_errors():
        # A key that a keyword replaces may still be `???`, so it is read only if it must be merged.
        arguments = {key: cfg[key] for key in cfg if key not in kwargs}
        for key, value in kwargs.items():
            merge = (
                isinstance(value, dict | DictConfig)
                and key in cfg
                and isinstance(cfg[key], dict | DictConfig)
            )
            arguments[key] = _merged(cfg[key], value) if merge else value
    where = key_of(cfg)
    target = resolve_target(arguments.pop("_target_"), where)
    if arguments.pop("_recursive_", True):
        arguments = {key: instantiate(value) for key, value in arguments.items()}
    try:
        return target(**arguments)
    except TypeError as error:
        if message := _explain_mismatch(str(error), target, arguments, where):
            raise ConfigError(message) from None
        # No check beforehand can know that a parameter without a default or an annotation wants a number.
        quoted = [
            key for key, text in arguments.items() if type(text) is str and spells_number_or_boolean(text)
        ]
        if quoted and re.search(r"\bstr\b", str(error)):
            listed = ", ".join(f"{join(where, key)} is the text {arguments[key]!r}" for key in quoted)
            raise ConfigError(
                f"{display_name(target)} failed ({error}), and {listed}. Remove the quotes if a number is meant."
            ) from error
        raise


def instantiate_offering(cfg: Any, offered: Mapping[str, Any], /, **kwargs: Any) -> Any:
    """`instantiate(cfg, **kwargs)`, again with `offered` if the target takes any keyword and fails for lack of one.

    A signature does not tell whether `**kwargs` go on to something that needs these values or that refuses them.
    """
    try:
        return instantiate(cfg, **kwargs)
    except (TypeError, KeyError) as error:
        absent = {name: value for name, value in offered.items() if name not in kwargs and name not in cfg}
        is_missed = any(repr(name) in str(error) for name in absent)
        if not is_missed or not takes_any_keyword(resolve_target(cfg["_target_"])):
            raise
    return instantiate(cfg, **kwargs, **absent)


def resolve_target(target: Any, where: str = "") -> Callable[..., Any]:
    """The callable behind a `_target_`, which may be one already, an import path or a lazy call."""
    key = join(where, "_target_")
    try:
        found = locate(target) if isinstance(target, str) else instantiate(target)
    except ConfigImportError as error:
        raise ConfigImportError(f"{key}: {error}") from None
    if not callable(found):
        raise ConfigError(f"{key} is {target!r}, which cannot be called. Name a class or a function.")
    return found


def _merged(base: Any, changes: Any) -> Any:
    return OmegaConf.merge(as_config(base), as_config(changes))


def _explain_mismatch(error: str, target: Any, arguments: dict[str, Any], where: str) -> str | None:
    """The message for a call whose keywords do not fit; None if the fault is inside the target."""
    accepted = parameters(target)
    unexpected = re.search(r"unexpected keyword argument '(.+?)'", error)
    if unexpected and unexpected[1] in arguments and unexpected[1] not in accepted:
        close = nearest(unexpected[1], accepted)
        hint = f"The nearest is {close}; it takes {', '.join(accepted)}." if close else "Remove the key."
        return f"{join(where, unexpected[1])} is not a parameter of {display_name(target)}. {hint}"
    if "missing" in error and "required" in error:
        required = [name for name, each in accepted.items() if each.default is each.empty]
        absent = [join(where, name) for name in required if name not in arguments and f"'{name}'" in error]
        if absent:
            return f"{display_name(target)} needs a value for {', '.join(absent)}. Set it in the config."
    return None


def dump_dataclass(obj: Any) -> dict[str, Any]:
    """A dataclass instance as a lazy call that `instantiate` turns back into an equal one."""
    if not _is_dataclass_instance(obj):
        raise TypeError(f"dump_dataclass takes an instance of a dataclass, not {obj!r}.")

    def dump(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(dump, value))
        return dump_dataclass(value) if _is_dataclass_instance(value) else value

    fields = {field.name: dump(getattr(obj, field.name)) for field in dataclasses.fields(obj) if field.init}
    return {"_target_": import_path(type(obj)) or type(obj), **fields}


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
