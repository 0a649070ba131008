"""Apply `key=value` overrides to a config, refusing keys that would have no effect."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, TupleConfig
from omegaconf.errors import OmegaConfBaseException

from libai.config.instantiate import resolve_target
from libai.config.known_keys import default_at, known_keys, target_of
from libai.config.names import display_name, import_path, locate, parameters, takes_any_keyword
from libai.config.nodes import describe, is_call, nearest, put, unresolved
from libai.config.override_values import Quoted, interpret, parse
from libai.config.yaml_syntax import MAX_DEPTH
from libai.errors import ConfigError

_KEY = re.compile(r"[^\s.\[\]]+(\.[^\s.\[\]]+|\[[^\s.\[\]]+\])*")
_LITERAL_HINT = "For the characters themselves, write \\${."

KeyPath = tuple[Any, ...]


class OverrideKeyError(ConfigError, KeyError):
    """An override whose key leads nowhere."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class DeletionError(ConfigError, NotImplementedError):
    """Hydra's `~key`."""


def apply_overrides(cfg: DictConfig, overrides: Iterable[str]) -> None:
    interpolated: list[tuple[str, Any, Any]] = []
    for text in overrides:
        key, equals, value = text.partition("=")
        if key.startswith("~"):
            raise DeletionError(
                f"{text}: an override cannot delete a key. Set it to null, or edit the config."
            )
        name = key.lstrip("+")
        parts = tuple(re.findall(r"[^.\[\]]+", name))
        if not equals or not _KEY.fullmatch(name) or name.startswith("-") or len(parts) > MAX_DEPTH:
            raise ConfigError(
                f"{text!r} is not an override. Write key=value, as in train.train_iter=100, "
                "and quote the whole of it if the value has spaces."
            )
        try:
            _Override(cfg, text, key != name, interpolated).enter(cfg, (), None, parts, parse(value))
        except OmegaConfBaseException as error:
            raise ConfigError(f"{text}: {describe(error)}. {_LITERAL_HINT if '${' in text else ''}") from None
    # An interpolation may name a key that a later override adds.
    for text, node, name in interpolated:
        try:
            node[name]
        except OmegaConfBaseException as error:
            raise ConfigError(f"{text}: {describe(error)}. {_LITERAL_HINT}") from None


@dataclass
class _Override:
    root: DictConfig
    text: str
    may_add: bool
    interpolated: list[tuple[str, Any, Any]]

    def enter(self, node: Any, path: KeyPath, parent: Any, parts: KeyPath, value: Any) -> None:
        """Set `parts` below `node`, a mutable container that is found at `path`."""
        key = self._find(node, path, parent, parts)
        path, rest = (*path, key), parts[1:]
        present = isinstance(node, ListConfig) or key in node.keys()  # noqa: SIM118 (`in` hides a `???`)
        current = _peek(node, key) if present else None if self.may_add else default_at(path)
        if key == "_target_" and not rest and isinstance(value, str):
            self._retarget(node, path, str(value))
        elif isinstance(current, TupleConfig) and rest:
            put(node, key, list(unresolved(current)))
            try:
                self.enter(node[key], path, node, rest, value)
            finally:
                put(node, key, tuple(unresolved(node[key])))
        elif rest or (isinstance(value, dict) and isinstance(current, dict | DictConfig)):
            if not present or (current is None and self.may_add):
                put(node, key, current if is_call(current) else {})
            elif not isinstance(current, DictConfig | ListConfig):
                raise OverrideKeyError(f"{self.text}: {_dotted(path)} is {current!r}, which has no keys.")
            # A new target comes first, since it decides which other keys are known.
            changes = {rest: value} if rest else {(str(name),): item for name, item in value.items()}
            try:
                for below in sorted(changes, key=lambda below: below != ("_target_",)):
                    self.enter(node[key], path, node, below, changes[below])
            except ConfigError:
                if not present:
                    del node[key]
                raise
        else:
            if present and isinstance(current, str) and OmegaConf.is_interpolation(node, key):
                # The text belongs to the key that is referred to, and says nothing of this key's type.
                current = default_at(path)
            put(node, key, self._convert(value, unresolved(current), path))
            if isinstance(value, str) and "${" in value:
                self.interpolated.append((self.text, node, key))

    def _find(self, node: Any, path: KeyPath, parent: Any, parts: KeyPath) -> Any:
        name = parts[0]
        number = int(name) if re.fullmatch(r"-?\d{1,18}", name, re.A) else None
        if isinstance(node, ListConfig):
            if number is None or not -len(node) <= number < len(node):
                raise OverrideKeyError(
                    f"{self.text}: {_dotted(path)} is a list of length {len(node)}, "
                    f"so it has no item {name}. Items are counted from 0."
                )
            return number % len(node)
        keys = list(node.keys())
        if name not in keys and number in keys:
            return number
        if name in keys or self.may_add:
            return name
        # A missing section is not made by accident: alone, its one key would not be enough.
        known = known_keys(node, path, parent) if path else []
        if name in known:
            return name
        raise OverrideKeyError(self._unknown(node, path, parts, [*keys, *known]))

    def _unknown(self, node: Any, path: KeyPath, parts: KeyPath, candidates: list[Any]) -> str:
        message = f"{self.text}: the config has no key {_dotted((*path, *parts))}"
        if is_call(node):
            message += f", and {parts[0]} is not a parameter of {display_name(node['_target_'])}"
        # The right name in the wrong place is likelier than a distant spelling in the right one.
        elsewhere = [_dotted(each) for each in _paths(unresolved(self.root), ()) if each[-1] == parts[-1]]
        close = nearest(parts[0], candidates, cutoff=0.8 if elsewhere else 0.0)
        best = _dotted((*path, close, *parts[1:])) if close else nearest(_dotted((*path, *parts)), elsewhere)
        hint = f" Did you mean {best}?" if best else ""
        return f"{message}.{hint} To add a new key, write +{self.text}"

    def _convert(self, value: Any, current: Any, path: KeyPath) -> Any:
        """The new value, in the kind of the one that it replaces."""
        new = interpret(value, str(current) if isinstance(current, Path) else current)
        if (
            new is None
            or current is None
            or isinstance(value, Quoted)
            or (isinstance(new, str) and "${" in new)
        ):
            return new
        key = _dotted(path)
        if isinstance(current, dict):
            example = next((name for name in current if name != "_target_"), "name")
            raise ConfigError(f"{self.text}: {key} is a section. Set a key in it, as in {key}.{example}=...")
        if not isinstance(new, str) or isinstance(current, str):
            return new
        if isinstance(current, Path):
            return Path(new)
        if isinstance(current, Enum) and new in type(current).__members__:
            return type(current)[new]
        if isinstance(current, Enum) and "." not in new:
            raise ConfigError(f"{self.text}: {key} takes one of {', '.join(type(current).__members__)}.")
        if import_path(current) or callable(current):
            return locate(new)
        names = isinstance(current, list | tuple) and all(isinstance(item, str) for item in current)
        if names and not new.startswith(("[", "(")) and "," not in new:
            return type(current)([new])  # One path, where there may be several.
        kinds = {bool: "true or false", int: "a number", float: "a number", list: "[a,b]", tuple: "(a,b)"}
        if type(current) in kinds:
            raise ConfigError(
                f"{self.text}: {key} is {current!r} now, so write {kinds[type(current)]}. "
                f"If you do mean the text, put it in quotes: \"{key}='{new}'\"."
            )
        return new

    def _retarget(self, node: DictConfig, path: KeyPath, name: str) -> None:
        """Swap the target, and drop the keys that only the old one takes."""
        new = resolve_target(name, _dotted(path[:-1]))
        old = parameters(target_of(node)) if is_call(node) and not takes_any_keyword(new) else {}
        dropped = [key for key in old if key in node and key not in parameters(new)]
        for key in dropped:
            del node[key]
        node["_target_"] = name
        # Every rank applies the overrides. OneFlow sets RANK to -1 in a process that has no launcher.
        if dropped and os.environ.get("RANK", "0") in ("0", "-1"):
            keys = ", ".join(_dotted((*path[:-1], key)) for key in dropped)
            logging.getLogger(__name__).warning("%s does not take %s: removed from the config.", name, keys)


def _peek(node: Any, key: Any) -> Any:
    """The present value; None if it is `???` or a broken interpolation, which an override may mend."""
    try:
        return node[key]
    except OmegaConfBaseException:
        return None


def _paths(value: Any, path: KeyPath) -> Iterator[KeyPath]:
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from _paths(child, (*path, key))


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
