"""Find text where a number or a boolean belongs, as `lr: "0.003"` in YAML gives."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import Container, DictConfig
from omegaconf.errors import OmegaConfBaseException

from libai.config.known_keys import default_at, model_default, target_of
from libai.config.names import parameters
from libai.config.nodes import is_call, unresolved
from libai.config.override_values import spells_number_or_boolean
from libai.errors import ConfigError

# Of the keys of `train` whose default is None, these take text. The others take numbers.
_TEXT_KEYS = {"save_dir", "storage_options", "allow_missing", "device_type", "entity", "name"}


def refuse_quoted_values(cfg: DictConfig) -> None:
    """Name every such key in one error. Left alone, "false" would count as true."""
    if faults := list(_faults(cfg, ())):
        raise ConfigError("\n  ".join(["The config has text where a number or a boolean belongs:", *faults]))


def _faults(node: Any, trail: tuple[tuple[Any, Any], ...]) -> Iterator[str]:
    """`trail` holds the (container, key) pairs that lead to `node`."""
    written = unresolved(node)
    for key, item in written.items() if isinstance(written, dict) else enumerate(written):
        steps = (*trail, (node, key))
        try:
            value = node[key]
        except OmegaConfBaseException:  # Reported, with its key, if the value is ever read.
            continue
        if isinstance(value, Container):
            yield from _faults(value, steps)
        elif isinstance(value, str) and spells_number_or_boolean(value) and _wants_a_number(steps):
            remedy = "Remove the quotes"
            if "${oc.env:" in item:
                remedy = f"A variable is always text; write ${{oc.decode:{item}}}"
            elif item != value:
                remedy = f"It comes from {item}; remove the quotes there"
            yield f"{'.'.join(str(key) for _, key in steps)} is the text {value!r}. {remedy}."


def _wants_a_number(steps: tuple[tuple[Any, Any], ...]) -> bool:
    """Judged by the parameter that receives the value, or by the shipped config's value for that key."""
    while not isinstance(steps[-1][0], DictConfig):  # An item of a list is of the list's kind.
        steps = steps[:-1]
    path, (node, key) = tuple(key for _, key in steps), steps[-1]
    call = steps[-2][0] if path[-2:-1] == ("cfg",) and not is_call(node) else node
    if is_call(call) and (parameter := parameters(target_of(call)).get(key)):
        words = set(re.findall(r"\w+", str(parameter.annotation)))
        if words & {"str", "Path", "PathLike"}:
            return False
        if words & {"int", "float", "bool"} or _numeric(parameter.default):
            return True
    if path[0] == "model":
        return _numeric(model_default(key))
    section = default_at(path[:-1])
    if isinstance(section, dict) and key in section and not is_call(node):
        return _numeric(section[key]) or (section[key] is None and key not in _TEXT_KEYS)
    return path == ("tokenization", key) and key != "tokenizer"


def _numeric(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, int | float)
