"""Small helpers over omegaconf trees. Every use of omegaconf's private node interface is here."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import AnyNode, Container, DictConfig, ListConfig, Node, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from libai.errors import ConfigError

_OBJECTS = {"allow_objects": True}


def as_config(value: Any) -> Any:
    """A dict as a DictConfig that may hold any object; anything else as it is."""
    return DictConfig(value, flags=_OBJECTS) if isinstance(value, dict) else value


def unresolved(value: Any) -> Any:
    """A config as plain dicts, lists and tuples, with `${...}` left as written."""
    return OmegaConf.to_container(value, resolve=False) if isinstance(value, Container) else value


def list_like(original: ListConfig, items: Iterable[Any]) -> ListConfig:
    """A ListConfig of finished objects, placed where `original` is so that `${...}` still resolves."""
    # Left to itself omegaconf would take dataclasses and dicts apart, and interpolate strings again.
    nodes = [
        item
        if isinstance(item, Node)
        else AnyNode(escape(item) if isinstance(item, str) else item, flags=_OBJECTS)
        for item in items
    ]
    return ListConfig(nodes, key=original._key(), parent=original._get_parent(), flags=_OBJECTS)


def put(node: DictConfig | ListConfig, key: Any, value: Any) -> None:
    """`node[key] = value`, where plain assignment would convert the value to the old one's type."""
    child = as_config({"value": value})._get_node("value")
    child._set_key(key)
    child._set_parent(node)
    node.__dict__["_content"][key] = child


def watch_interpolations(node: Container, around: Callable[[str, Callable[[], Any]], Any]) -> None:
    """Make each interpolation in this tree go through `around(its text, a function that resolves it)`."""
    resolve = node.resolve_parse_tree
    node.__dict__["resolve_parse_tree"] = lambda parse_tree, node, **more: around(
        str(node._value()), lambda: resolve(parse_tree, node, **more)
    )
    content = node.__dict__["_content"]
    for child in content.values() if isinstance(content, dict) else content or ():
        if isinstance(child, Container):
            watch_interpolations(child, around)


def restore_callables(node: Any) -> None:
    """Turn each callable dataclass instance in this tree, such as a collator, into a lazy call that rebuilds it.

    omegaconf takes a dataclass instance apart into its fields, which alone could not be called.
    """
    content = node.__dict__["_content"] if isinstance(node, Container) else None
    if not isinstance(content, dict | list | tuple):
        return
    for child in content.values() if isinstance(content, dict) else content:
        restore_callables(child)
    kind = node._metadata.object_type
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and issubclass(kind, Callable):  # type: ignore
        for field in dataclasses.fields(kind):
            if not field.init:
                del node.__dict__["_content"][field.name]
        node._metadata.object_type, node._metadata.flags = dict, dict(_OBJECTS)
        put(node, "_target_", functools.partial(kind))


def key_of(node: Any) -> str:
    """The dotted key of a node in its tree; empty for a root or a plain mapping."""
    return node._get_full_key(None) if isinstance(node, Container) else ""


def join(prefix: str, key: Any) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def is_call(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def escape(text: str) -> str:
    """What to store so that reading it back gives `text`, even if that contains `${`."""
    return re.sub(r"(?<!\\)(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)


def nearest(word: Any, candidates: Iterable[Any], cutoff: float = 0.0) -> str | None:
    by_lower = {str(name).lower(): str(name) for name in candidates}
    matches = difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def describe(error: OmegaConfBaseException) -> str:
    """An omegaconf error on one line, key first."""
    message = str(error).partition("\n")[0]
    return f"{error.full_key}: {message}" if error.full_key else message


@contextmanager
def config_errors(prefix: str = "") -> Iterator[None]:
    """Report omegaconf's complaints (a broken `${...}`, a `???` left unset) as the user's mistake."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise ConfigError(prefix + describe(error)) from None
