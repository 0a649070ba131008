"""YAML text to plain data and back: PyYAML's safe subset, with limits and without its surprises.

PyYAML does the parsing. Its C parser, libyaml, would need no help with most tabs, and omegaconf's loader, which is
built on it, limits aliases. But libyaml refuses a line that holds only a tab, a tab after a list's dash, and the
escapes with which a file name that is not UTF-8 is saved. So this uses the Python parser, and adds those parts.
"""

import re
from typing import Any

import yaml

from libai.errors import ConfigError

MAX_DEPTH = 32
MAX_NODES = 20_000

_TAG = "tag:yaml.org,2002:"
# Tried before PyYAML's own rules, which read 1e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-02 as a date.
_PLAIN_SCALARS = [
    (
        re.compile(r"[-+]?(0[\d_]+|\d+(,\d+)+(\.\d+)?|\d+(\.\d{3})+,\d+|\d+,\d+[eE][-+]?\d+)", re.A),
        "!ambiguous",
    ),
    (re.compile(r"[\u00a0\u200b\u3000\ufeff].*|.*[\u00a0\u200b\u3000\ufeff]|[“‘].*[”’]|−[\d.].*"), "!pasted"),
    (re.compile(r"[-+]?((\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+|\.\d+)", re.A), _TAG + "float"),
    (re.compile(r"None"), _TAG + "null"),
    (re.compile(r"[-+]?\d[\d_]*(:\d+)+(\.[\d_]*)?|\d{4}-\d\d?-\d\d?([Tt ].*)?|=", re.A), _TAG + "str"),
]


def _plain_tag(kind: Any, value: str, implicit: Any) -> str | None:
    if kind is not yaml.ScalarNode or not implicit[0]:
        return None
    return next((tag for pattern, tag in _PLAIN_SCALARS if pattern.fullmatch(value)), None)


def _end_of_blanks(text: str, start: int) -> int:
    match = re.compile(r"[^ \t]").search(text, start)
    return match.start() if match else len(text)


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = 0
        self.count = 0
        self.extents: dict[yaml.Node, tuple[int, int]] = {}  # Size and height, with aliases expanded.

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _plain_tag(kind, value, implicit) or super().resolve(kind, value, implicit)

    def scan_to_next_token(self) -> None:
        # YAML allows tabs between tokens and at the end of a line; PyYAML refuses them everywhere.
        super().scan_to_next_token()
        while self.peek() == "\t":
            start, end = self.pointer, _end_of_blanks(self.buffer, self.pointer)
            while start and self.buffer[start - 1] in " \t":
                start -= 1
            if start <= self.pointer - self.column and self.buffer[end] not in "#\r\n\0":
                return  # This tab is indentation, which PyYAML is right to refuse.
            self.forward(end - self.pointer)
            super().scan_to_next_token()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self.count
        self.depth += 1
        self.count += 1
        self._check_limits(self.depth, event.start_mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self.extents:
                raise _problem(f"the alias *{event.anchor} is inside what it refers to", event.start_mark)
            size, height = self.extents[node]
            self.count = before + size
            self._check_limits(self.depth + height, event.start_mark)
            return node
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            children = [child for pair in node.value for child in pair]
        self.extents[node] = self.count - before, 1 + max((self.extents[c][1] for c in children), default=0)
        return node

    def _check_limits(self, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _problem(f"a config may be nested at most {MAX_DEPTH} levels deep", mark)
        if self.count > MAX_NODES:
            raise _problem(
                f"a config may hold at most {MAX_NODES} keys and values, with aliases expanded", mark
            )

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag == "!ambiguous":
            remedy = "Write a number without leading zeros or commas (0.5, 1000), and put text in quotes"
            raise _problem(f"{node.value} could be a number or text. {remedy}", node.start_mark)
        if node.tag == "!pasted":
            remedy = "Type it again with plain ones, or put it in straight quotes"
            raise _problem(
                f"{node.value!a} has a typographic space, quote or minus. {remedy}", node.start_mark
            )
        if node.tag not in self.yaml_constructors:
            remedy = "Write {_import_: dotted.name}, {_tuple_: [...]} or a _target_ instead"
            raise _problem(f"the tag {node.tag.replace(_TAG, '!!')} is not read. {remedy}", node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # What PyYAML raises for `!!int x` and the like.
            raise _problem(f"this is not a valid {node.tag.removeprefix(_TAG)}", node.start_mark) from None


def _check_keys(node: yaml.MappingNode) -> None:
    lines: dict[tuple[str, str], int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if (key.tag, key.value) in lines:
                first = lines[key.tag, key.value]
                raise _problem(f"{key.value} was already set on line {first}. Keep one", key.start_mark)
            lines[key.tag, key.value] = key.start_mark.line + 1


class Verbatim(str):
    """Text of many lines, which is written as a block where YAML allows that."""


class _Dumper(yaml.SafeDumper):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        # Text is quoted if either our reader or a stock one would take it for something else.
        stock = super().resolve(kind, value, implicit)
        return (_plain_tag(kind, value, implicit) or stock) if stock == _TAG + "str" else stock

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break.
        return self.represent_scalar(_TAG + "str", data, style=None if data.isprintable() else '"')

    def represent_verbatim(self, data: Verbatim) -> yaml.ScalarNode:
        return self.represent_scalar(
            _TAG + "str", str(data), "|" if data.replace("\n", "").isprintable() else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(Verbatim, _Dumper.represent_verbatim)


def parse(text: str, source: object) -> Any:
    """The one document in `text`; None if it is empty. Errors name `source` and the line."""
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        message = f"{source}, line {mark.line + 1}: {error.problem}"
        if error.context and error.context_mark:
            message += f" ({error.context}, from line {error.context_mark.line + 1})"
        hint = " YAML is indented with spaces, not tabs." if "'\\t'" in message else ""
        # An odd space after a key hides its colon, and the parser stumbles only on a later line.
        for number, earlier in enumerate(text.splitlines()[: mark.line + 1], 1):
            if odd := re.match(r"[^#'\"]*:([\u00a0\u200b\u3000])", earlier):
                hint = f" Line {number} has the typographic space {odd[1]!a} after a colon; type it again."
        # Shown with escapes, since the cause is often a character that cannot be seen.
        line = "".join(text.splitlines()[mark.line : mark.line + 1])[:120]
        raise ConfigError(f"{message}.{hint}" + (f"\n    {line!r}" if line else "")) from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{source}, line {number}: remove the control character {chr(error.character)!a}."
        ) from None
    except (ValueError, OverflowError):  # PyYAML's scanner, on an escape beyond the last character.
        raise ConfigError(
            f"{source}: a \\U escape names no character. Put Windows paths in single quotes."
        ) from None
    if len(documents) > 1:
        raise ConfigError(f"{source} holds {len(documents)} YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=1_000_000)
