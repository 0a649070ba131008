"""The saved form of a config: plain YAML, with one-key mappings for what YAML has no type for."""

import functools
import inspect
import numbers
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from libai.config import yaml_syntax
from libai.config.expansion import check_expansion
from libai.config.names import ConfigImportError, import_path, locate
from libai.config.nodes import as_config, config_errors, is_call, join, unresolved
from libai.config.text import MAX_BYTES, read_text, write_text
from libai.errors import ConfigError

VERSION = 1
_VERSION_KEY = "_version_"
_MARKERS = {"_import_": str, "_tuple_": list, "_path_": str}
_SCALARS = (type(None), bool, int, float, str, bytes)


def load_yaml(path: Path) -> DictConfig:
    return _from_text(read_text(path), path)


def save_yaml(cfg: Any, path: Path) -> None:
    text = _to_text(cfg)
    if len(text.encode()) > MAX_BYTES:
        raise ConfigError(
            "The config is over 1 MiB as YAML. Keep data in files, and name those in the config."
        )
    if _to_text(_from_text(text, f"The YAML for {path}")) != text:
        raise ConfigError(f"The config would not load back unchanged from {path}, so it was not saved.")
    write_text(path, text)


def _from_text(text: str, source: object) -> DictConfig:
    data = yaml_syntax.parse(text, source)
    if not isinstance(data, dict):
        found = "is empty" if data is None else f"holds a {type(data).__name__}"
        raise ConfigError(f"{source} {found}. A config is a mapping of sections, such as `train:`.")
    version = data.pop(_VERSION_KEY, VERSION)
    if version not in (VERSION, str(VERSION)):
        raise ConfigError(
            f"{source} has format version {version!r}, and this LiBai reads {VERSION}. Upgrade it."
        )
    data = {key: _decode(value, str(key), source) for key, value in data.items()}
    with config_errors(f"{source}: "):
        check_expansion(data, source)
        return as_config(data)


def _decode(value: Any, key: str, source: object) -> Any:
    if isinstance(value, list):
        return [_decode(item, f"{key}[{index}]", source) for index, item in enumerate(value)]
    if isinstance(value, str) and value.count("${") > yaml_syntax.MAX_DEPTH:
        raise ConfigError(f"{source}: {key} has more than {yaml_syntax.MAX_DEPTH} interpolations.")
    if not isinstance(value, dict):
        return value
    marker = next((name for name in _MARKERS if name in value), None)
    if marker is None:
        return {name: _decode(item, join(key, name), source) for name, item in value.items()}
    content = value[marker]
    if len(value) > 1 or not isinstance(content, _MARKERS[marker]):
        raise ConfigError(f"{source}: {key} must hold {marker} alone, with a {_MARKERS[marker].__name__}.")
    if marker == "_tuple_":
        return tuple(_decode(content, key, source))
    try:
        return Path(value[marker]) if marker == "_path_" else locate(value[marker])
    except ConfigImportError as error:
        raise ConfigImportError(f"{source}: {key}: {error}") from None


def _to_text(cfg: Any) -> str:
    if not isinstance(cfg, Mapping):
        raise TypeError(f"Only a mapping can be saved as a config, not {type(cfg).__name__}.")
    problems: list[str] = []
    data = _encode(cfg, "", problems, in_call=False)
    if problems:
        raise ConfigError(
            "\n  ".join(["The config cannot be saved, so the run could not be repeated:", *problems])
        )
    return yaml_syntax.dump({_VERSION_KEY: VERSION, **data})


def _encode(value: Any, key: str, problems: list[str], in_call: bool) -> Any:
    value = unresolved(value)
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return _encode_mapping(value, key, problems, in_call)
    if type(value) in (list, tuple):
        items = [_encode(item, f"{key}[{index}]", problems, in_call) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"_tuple_": items}
    if isinstance(value, Path):
        return {"_path_": str(value)}
    if isinstance(value, numbers.Real) and hasattr(value, "item") and not isinstance(value, Enum):
        return value.item()  # A NumPy scalar.
    if name := import_path(value):
        return {"_import_": name}
    problems.append(f"{key} {_why_unnamed(value)}")
    return None


def _encode_mapping(value: dict[Any, Any], key: str, problems: list[str], in_call: bool) -> dict[Any, Any]:
    call = is_call(value)
    # Keywords and sections are sorted; a dict that a target receives keeps its order, which may matter to it.
    names = (
        list(value)
        if in_call and not call
        else sorted(value, key=lambda name: (name != "_target_", str(name)))
    )
    result = {}
    for name in names:
        if type(name) not in _SCALARS or name in _MARKERS or (name == _VERSION_KEY and not key):
            problems.append(f"{join(key, name)}: a saved config cannot have the key {name!r}. Rename it.")
        result[name] = _encode(value[name], join(key, name), problems, in_call or call)
    if call and isinstance(result["_target_"], dict):
        result["_target_"] = result["_target_"].get("_import_", result["_target_"])
    return result


def _why_unnamed(value: Any) -> str:
    move = "in a module of its own, and import it into the config by its absolute name."
    if isinstance(value, functools.partial) and not value.args and not value.keywords:
        value = value.func  # How LazyCall holds a dataclass that has no import path.
    if isinstance(value, Enum):
        value = type(value)
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        name = type(value).__name__
        return f"is an instance of {name}. Describe it instead of building it: LazyCall({name})(...)."
    name = value.__qualname__
    if "<locals>" in name:
        maker = name.partition(".<locals>")[0]
        return (
            f"was made inside {maker}(). Write LazyCall({maker})(...), or define it at the top level {move}"
        )
    if value.__name__ == "<lambda>":
        return f"is a lambda. Define a function {move}"
    place = {"__main__": "the training script"}.get(value.__module__, "a config file")
    if not value.__module__.startswith("__"):
        return f"is {name}, which cannot be imported from {value.__module__}. Define it {move}"
    return f"is {name}, which is defined in {place}. Define it {move}"
