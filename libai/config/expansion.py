"""Refuse `${...}` that would expand without bound, before omegaconf resolves any of it.

This follows references only to measure them. One that leads nowhere is left for omegaconf to report, since an
override may yet supply it.
"""

import re
from typing import Any, NoReturn

from libai.config.text import MAX_BYTES
from libai.config.yaml_syntax import MAX_DEPTH, MAX_NODES
from libai.errors import ConfigError

_ESCAPED = re.compile(r"\\\\|\\\$")
_INNERMOST = re.compile(r"\$\{([^{}]*)\}")
# A key, alone or as the first argument of one of omegaconf's resolvers that read other keys.
_REFERENCE = re.compile(r"""\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:[\s'"]*)?(\.*)([^\s,'"]*)""")

_KeyPath = tuple[str, ...]


def check_expansion(data: dict[Any, Any], source: object) -> None:
    _Meter(data, source).measure()


class _Meter:
    def __init__(self, data: dict[Any, Any], source: object) -> None:
        self.root, self.source = _with_text_keys(data), source
        self.values = self.characters = 0
        self.key: _KeyPath = ()  # of the value, as written, that is being expanded

    def measure(self) -> None:
        pending: list[tuple[Any, _KeyPath, int]] = [(self.root, (), 0)]
        while pending:
            value, path, hops = pending.pop()
            if hops:
                self._spend(0)
            else:
                self.key = path
            value, home = self._follow(value, path, hops)
            if isinstance(value, dict):  # building it builds all that is in it
                pending += [(value[key], (*home, key), hops + (home != path)) for key in reversed(value)]

    def _follow(self, value: Any, path: _KeyPath, hops: int) -> tuple[Any, _KeyPath]:
        """What the value at `path` stands for, and where that is."""
        if not isinstance(value, str) or "${" not in value:
            return value, path
        if hops >= MAX_DEPTH:
            self._refuse(f"leads back to itself, or through more than {MAX_DEPTH} interpolations")

        def as_text(match: re.Match[str]) -> str:
            text = str(self._find(match[1], path, hops + 1)[0])
            self._spend(len(text))
            return re.sub("[{}]", " ", text)

        text, count = _ESCAPED.sub("_", value), 1
        while count:
            if whole := _INNERMOST.fullmatch(text):
                return self._find(whole[1], path, hops + 1)
            text, count = _INNERMOST.subn(as_text, text)
        return text, path

    def _find(self, reference: str, start: _KeyPath, hops: int) -> tuple[Any, _KeyPath]:
        self._spend(0)
        dots, keys = _REFERENCE.match(reference).groups()  # type: ignore[union-attr]
        value: Any = self.root
        path: _KeyPath = ()
        for key in *start[: -len(dots)], *re.findall(r"[^.\[\]]+", keys):
            if isinstance(value, dict) and key not in value and re.fullmatch(r"-[0-9]{1,9}", key):
                key = str(len(value) + int(key))
            if not isinstance(value, dict) or key not in value:
                return "", start
            value, path = self._follow(value[key], (*path, key), hops)
        return (value, path) if path else ("", start)

    def _spend(self, characters: int) -> None:
        self.values, self.characters = self.values + 1, self.characters + characters
        if self.values > MAX_NODES or self.characters > MAX_BYTES:
            self._refuse(f"takes the config's interpolations past {MAX_NODES} values or 1 MiB of text")

    def _refuse(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self.source}: {'.'.join(self.key)} {problem}. Write the value out.")


def _with_text_keys(value: Any) -> Any:
    """Every container as a dict, keyed as an interpolation names its items."""
    if not isinstance(value, dict | list | tuple):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {str(key): _with_text_keys(item) for key, item in items}
