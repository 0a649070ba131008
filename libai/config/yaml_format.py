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
from libai.config.object_state import PLAIN
from libai.config.references import SOURCES_KEY, ReferenceWriter, build_objects
from libai.config.text import MAX_BYTES, read_text, write_text
from libai.errors import ConfigError

# Version 2 adds `_built_` and `_sources_`. A config that needs neither is written as version 1.
VERSION = 2
_VERSION_KEY, _BUILT = "_version_", "_built_"
_MARKERS = {"_import_": str, "_tuple_": list, "_path_": str}


def load_yaml(path: Path) -> DictConfig:
    return _from_text(read_text(path), path)


def save_yaml(cfg: Any, path: Path) -> None:
    text, objects = _to_text(cfg)
    if len(text.encode()) > MAX_BYTES:
        raise ConfigError(
            "The config is over 1 MiB as YAML. Keep data in files, and name those in the config."
        )
    if _to_text(_from_text(text, f"The YAML for {path}", objects))[0] != text:
        raise ConfigError(f"The config would not load back unchanged from {path}, so it was not saved.")
    write_text(path, text)


def _from_text(text: str, source: object, objects: dict[str, Any] | None = None) -> DictConfig:
    """`objects` are those that the text refers to, if they exist already and its sources need not be run."""
    data = yaml_syntax.parse(text, source)
    if not isinstance(data, dict):
        found = "is empty" if data is None else f"holds a {type(data).__name__}"
        raise ConfigError(f"{source} {found}. A config is a mapping of sections, such as `train:`.")
    version = data.pop(_VERSION_KEY, 1)
    if version in (1, "1"):
        objects = None
    elif version in (2, "2"):
        section = data.pop(SOURCES_KEY, {})
        objects = build_objects(section, source) if objects is None else objects
    else:
        raise ConfigError(
            f"{source} has format version {version!r}, and this LiBai reads up to {VERSION}. Upgrade it."
        )
    data = {key: _decode(value, str(key), source, objects) for key, value in data.items()}
    with config_errors(f"{source}: "):
        check_expansion(data, source)
        return as_config(data)


def _decode(value: Any, key: str, source: object, objects: dict[str, Any] | None) -> Any:
    if isinstance(value, list):
        return [_decode(item, f"{key}[{index}]", source, objects) for index, item in enumerate(value)]
    if isinstance(value, str) and value.count("${") > yaml_syntax.MAX_DEPTH:
        raise ConfigError(f"{source}: {key} has more than {yaml_syntax.MAX_DEPTH} interpolations.")
    if not isinstance(value, dict):
        return value
    markers = _MARKERS if objects is None else {**_MARKERS, _BUILT: str}
    marker = next((name for name in markers if name in value), None)
    if marker is None:
        return {name: _decode(item, join(key, name), source, objects) for name, item in value.items()}
    content = value[marker]
    if len(value) > 1 or not isinstance(content, markers[marker]):
        raise ConfigError(f"{source}: {key} must hold {marker} alone, with a {markers[marker].__name__}.")
    if marker == "_tuple_":
        return tuple(_decode(content, key, source, objects))
    if marker == _BUILT:
        if not objects or content not in objects:
            raise ConfigError(
                f"{source}: {key} refers to {content}, which its {SOURCES_KEY} do not build. Does the Python "
                "config choose its keys by the environment? Set the key here, or start from that config."
            )
        return objects[value[marker]]
    try:
        return Path(value[marker]) if marker == "_path_" else locate(value[marker])
    except ConfigImportError as error:
        raise ConfigImportError(f"{source}: {key}: {error}") from None


def _to_text(cfg: Any) -> tuple[str, dict[str, Any]]:
    """The YAML, and the objects that it holds by reference."""
    if not isinstance(cfg, Mapping):
        raise TypeError(f"Only a mapping can be saved as a config, not {type(cfg).__name__}.")
    encoder = _Encoder()
    data = encoder.encode(cfg, "", in_call=False)
    if encoder.problems:
        raise ConfigError(
            "\n  ".join(["The config cannot be saved, so the run could not be repeated:", *encoder.problems])
        )
    if sources := encoder.references.section():
        data[SOURCES_KEY] = sources
    return yaml_syntax.dump({_VERSION_KEY: 2 if sources else 1, **data}), encoder.references.objects


class _Encoder:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.references = ReferenceWriter()

    def encode(self, value: Any, key: str, in_call: bool) -> Any:
        value = unresolved(value)
        if type(value) in PLAIN:
            return value
        if isinstance(value, dict):
            return self._mapping(value, key, in_call)
        if type(value) in (list, tuple):
            items = [self.encode(item, f"{key}[{index}]", in_call) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"_tuple_": items}
        if isinstance(value, Path):
            return {"_path_": str(value)}
        if isinstance(value, numbers.Real) and hasattr(value, "item") and not isinstance(value, Enum):
            return value.item()  # A NumPy scalar.
        if name := import_path(value):
            return {"_import_": name}
        if reference := self.references.reference(value):
            return {_BUILT: reference}
        self.problems.append(f"{key} {_why_unnamed(value)}")
        return None

    def _mapping(self, value: dict[Any, Any], key: str, in_call: bool) -> dict[Any, Any]:
        call = is_call(value)
        # Keywords and sections are sorted; a dict that a target receives keeps its order, which may matter to it.
        names = (
            list(value)
            if in_call and not call
            else sorted(value, key=lambda name: (name != "_target_", str(name)))
        )
        reserved = {*_MARKERS, _BUILT, *(() if key else (_VERSION_KEY, SOURCES_KEY))}
        result = {}
        for name in names:
            if type(name) not in PLAIN or name in reserved:
                self.problems.append(
                    f"{join(key, name)}: a saved config cannot have the key {name!r}. Rename it."
                )
            result[name] = self.encode(value[name], join(key, name), in_call or call)
        if call and isinstance(result["_target_"], dict):
            result["_target_"] = result["_target_"].get("_import_", result["_target_"])
        return result


def _why_unnamed(value: Any) -> str:
    """For an object that has no import path, and that no config file put into the config."""
    if isinstance(value, functools.partial) and not value.args and not value.keywords:
        value = value.func  # How LazyCall holds a dataclass that has no import path.
    if isinstance(value, Enum):
        value = type(value)
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        name = type(value).__name__
        return (
            f"is an instance of {name}. Build it in the config file, or describe it: LazyCall({name})(...)."
        )
    move = "in the config file, or at the top level of a module that can be imported."
    name = value.__qualname__
    if "<locals>" in name:
        maker = name.partition(".<locals>")[0]
        return f"was made inside {maker}(). Write LazyCall({maker})(...), or define it {move}"
    if value.__name__ == "<lambda>":
        return f"is a lambda that no config file set. Define it as a function {move}"
    if value.__module__ == "__main__":
        return f"is {name}, which is defined in the training script. Define it {move}"
    return f"is {name}, which cannot be imported from {value.__module__}. Define it {move}"
