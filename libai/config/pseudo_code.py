"""A config as Python-like text."""

from collections.abc import Iterator
from typing import Any

from libai.config.names import display_name
from libai.config.nodes import is_call, unresolved

_WIDTH = 100


def to_py(cfg: Any, prefix: str) -> str:
    return "".join(f"{line}\n" for line in _assignments(unresolved(cfg), prefix.removesuffix(".")))


def _assignments(value: Any, name: str) -> Iterator[str]:
    if not isinstance(value, dict) or is_call(value) or not value:
        yield f"{name or 'cfg'} = {_expression(value, '', len(name) + 3)}"
        return
    for key in sorted(value, key=str):
        child = f"{name}.{key}".removeprefix(".") if str(key).isidentifier() else f"{name}[{key!r}]"
        yield from _assignments(value[key], child)


def _expression(value: Any, indent: str, taken: int) -> str:
    """`value` on one line if it fits after `taken` columns, and otherwise with an item on each line."""
    if is_call(value):
        target = value["_target_"]
        name = _expression(target, indent, taken) if is_call(target) else display_name(target)
        opening, closing = f"{name}(", ")"
        items = [(f"{key}=", value[key]) for key in sorted(value, key=str) if key != "_target_"]
    elif isinstance(value, dict):
        opening, closing, items = "{", "}", [(f"{key!r}: ", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        opening, closing = ("[", "]") if isinstance(value, list) else ("(", ")")
        items = [("", item) for item in value]
    else:
        return repr(value) if isinstance(value, str) else display_name(value)
    inner = indent + "    "
    texts = [label + _expression(item, inner, len(inner + label)) for label, item in items]
    line = opening + ", ".join(texts) + ("," if opening == "(" and len(texts) == 1 else "") + closing
    if "\n" not in line and taken + len(line) <= _WIDTH:
        return line
    return opening + "\n" + "".join(f"{inner}{text},\n" for text in texts) + indent + closing
