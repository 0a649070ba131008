"""Lazy calls, and the one entry point for loading, saving and overriding configs."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig

from libai.config.names import import_path, locate
from libai.config.nodes import as_config, config_errors, nearest
from libai.config.overrides import apply_overrides
from libai.config.pseudo_code import to_py
from libai.config.python_files import run_config_file
from libai.config.sources import Sources, note_objects, recording, running
from libai.config.yaml_format import load_yaml, save_yaml
from libai.errors import ConfigError

__all__ = ["LazyCall", "LazyConfig", "locate"]


class LazyCall:
    """`LazyCall(f)(x=1)` is an editable config that `instantiate` turns into `f(x=1)`."""

    def __init__(self, target: Any) -> None:
        if not (callable(target) or isinstance(target, str | Mapping)):
            raise TypeError(f"LazyCall takes a callable, an import path or a lazy call, not {target!r}.")
        if isinstance(target, type) and (dataclasses.is_dataclass(target) or target in (dict, list, tuple)):
            # omegaconf would take these classes for a schema.
            target = import_path(target) or functools.partial(target)
        self._target = target

    def __call__(self, /, *args: Any, **kwargs: Any) -> DictConfig:
        if args:
            raise TypeError(f"A lazy call takes keywords only; give {args[0]!r} its parameter's name.")
        return as_config({**kwargs, "_target_": self._target})


class LazyConfig:
    """Loads, saves and edits trees of lazy calls."""

    @staticmethod
    def load(filename: str | os.PathLike[str], keys: str | tuple[str, ...] | None = None) -> Any:
        """Load a .py or .yaml config: its public dicts and configs, or the values that `keys` names."""
        path = Path(filename).expanduser()
        if not os.fspath(filename):
            raise ConfigError("No config file was given. Pass one with --config-file.")
        outer = running()  # if a config is loading this one
        sources = outer or Sources(Path(os.path.abspath(path)))
        if not sources.is_file(Path(os.path.abspath(path))):
            raise ConfigError(_not_a_file(path))
        names = (keys,) if isinstance(keys, str) else keys
        values: Any
        with config_errors(f"{path}: "):
            if path.suffix.lower() in (".yaml", ".yml"):
                values = _picked(load_yaml(path), names, path)
            elif path.suffix.lower() == ".py":
                with recording(sources):
                    values = run_config_file(path)
                values = _sections(values, path) if names is None else _picked(values, names, path)
                if outer is None:
                    note_objects(dict(values), sources)
            else:
                raise ConfigError(f"{path} is not a config: its name must end in .py, .yaml or .yml.")
        if keys is None:
            return values
        return values[keys] if isinstance(keys, str) else tuple(values[key] for key in keys)

    @staticmethod
    def load_rel(filename: str | os.PathLike[str], keys: str | tuple[str, ...] | None = None) -> Any:
        """`load`, with the path taken from the folder of the calling file."""
        caller = inspect.stack(context=0)[1].filename
        return LazyConfig.load(Path(caller).parent / filename, keys)

    @staticmethod
    def save(cfg: Any, filename: str | os.PathLike[str]) -> None:
        """Write plain YAML that loads back as `cfg`, or raise ConfigError and write nothing."""
        save_yaml(cfg, Path(filename))

    @staticmethod
    def apply_overrides(cfg: DictConfig, overrides: Iterable[str] | None) -> DictConfig:
        """Apply `key=value` strings to `cfg` in place, and return it."""
        apply_overrides(cfg, overrides or ())
        return cfg

    @staticmethod
    def to_py(cfg: Any, prefix: str = "cfg.") -> str:
        """The config as Python-like text, for people to read."""
        return to_py(cfg, prefix)


def _picked(values: Any, names: Iterable[str] | None, path: Path) -> Any:
    if names is None:
        return values
    for name in names:
        if name not in values:
            raise ConfigError(f"{path} defines no {name}. The nearest is {nearest(name, values)}.")
    return {name: as_config(values[name]) for name in names}


def _sections(values: Mapping[str, Any], path: Path) -> DictConfig:
    kinds = (dict, DictConfig, ListConfig)
    try:
        return as_config({k: v for k, v in values.items() if isinstance(v, kinds) and not k.startswith("_")})
    except RecursionError:
        raise ConfigError(
            f"{path} has a dict that contains itself, or is nested too deeply. If it is not a section, "
            "begin its name with an underscore."
        ) from None


def _not_a_file(path: Path) -> str:
    if path.is_dir():
        return f"{path} is a folder. Name a config file, such as {path / 'config.yaml'}."
    close = nearest(path.name, (file.name for file in path.parent.glob("*.*")), cutoff=0.7)
    hint = f" Did you mean {path.with_name(close)}?" if close else ""
    return f"There is no config file {path} (working folder: {Path.cwd()}).{hint}"
