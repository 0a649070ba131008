"""Reading configs from code: `configurable`, `try_get_key` and `get_config`."""

import functools
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from libai.config.lazy import LazyConfig
from libai.config.names import parameters, takes_any_keyword
from libai.config.nodes import as_config, config_errors, nearest
from libai.config.python_files import SHIPPED
from libai.errors import ConfigError


def configurable(init_func: Any = None, *, from_config: Callable[..., dict[str, Any]] | None = None) -> Any:
    """Let a class or function be called with a config in place of its arguments.

    Put `@configurable` on the `__init__` of a class that has a classmethod `from_config(cls, cfg)`, or
    `@configurable(from_config=f)` on a function. When the first argument, or `cfg=`, is a DictConfig,
    `from_config` turns it into keywords; further keywords that it does not take override its result.
    """
    if from_config is not None and init_func is None:
        return functools.partial(_configurable_function, from_config)
    if from_config is not None or getattr(init_func, "__name__", None) != "__init__":
        raise TypeError("Use @configurable on __init__, or @configurable(from_config=f) on a function.")

    @functools.wraps(init_func)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if not _given_config(args, kwargs):
            return init_func(self, *args, **kwargs)
        if not hasattr(type(self), "from_config"):
            raise TypeError(f"{type(self).__name__} is @configurable, so it needs a classmethod from_config.")
        return init_func(self, **_keywords(type(self).from_config, args, kwargs))

    return init


def _configurable_function(from_config: Callable[..., dict[str, Any]], function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _given_config(args, kwargs):
            return function(**_keywords(from_config, args, kwargs))
        return function(*args, **kwargs)

    call.from_config = from_config  # type: ignore[attr-defined]
    return call


def _given_config(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return isinstance(args[0] if args else kwargs.get("cfg"), DictConfig)


def _keywords(from_config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    args = args or (kwargs.pop("cfg"),)
    taken = kwargs if takes_any_keyword(from_config) else parameters(from_config)
    with config_errors(f"{getattr(from_config, '__qualname__', 'from_config')} cannot read its config. "):
        result = from_config(*args, **{key: value for key, value in kwargs.items() if key in taken})
    return {**result, **{key: value for key, value in kwargs.items() if key not in taken}}


def try_get_key(cfg: Any, *keys: str, default: Any = None) -> Any:
    """The value of the first dotted key that `cfg` has, or `default`."""
    absent = object()
    for key in keys:
        with config_errors():
            value = OmegaConf.select(as_config(cfg), key, default=absent)
        if value is not absent:
            return value
    return default


def get_config(config_path: str) -> DictConfig:
    """A fresh copy of a config that ships with LiBai, such as `common/train.py`."""
    path = SHIPPED / config_path
    if not path.is_file():
        close = nearest(config_path, (file.relative_to(SHIPPED) for file in SHIPPED.rglob("*.py")))
        raise ConfigError(f"LiBai ships no config {config_path}. The nearest is {close}.")
    return LazyConfig.load(path)
