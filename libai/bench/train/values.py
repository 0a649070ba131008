"""A job file's JSON, and its values as people type them. Each reader takes the key, for its message."""

import json
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from libai.bench.choices import one_of
from libai.errors import ConfigError

Reader = Callable[[str, Any], Any]
MAX_WHOLE = 10**9


def parse_json(source: str, name: str | Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if repr(found.setdefault(key, value)) != repr(value) and not key.startswith("_"):
                raise ConfigError(
                    f"{name} sets {key} twice, to {found[key]!r:.60} and {value!r:.60}. Keep one."
                )
        return found

    try:
        content = json.loads(source, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        line = source.split("\n")[error.lineno - 1][max(error.colno - 80, 0) :][:120]
        raise ConfigError(
            f"{name}, line {error.lineno}: {error.msg}. JSON has straight double quotes, and no comments or "
            f"trailing commas.\n    {line.strip()!a}"
        ) from None
    except ConfigError:
        raise
    except (RecursionError, ValueError):
        raise ConfigError(f"{name} is nested too deeply, or has a number that is too long.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{name} must hold one JSON object, not {content!r:.60}.")
    return content


def section(where: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    """An object's keys, in any case. Null means unset, and a key that begins with `_` is a comment."""
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must hold keys and values, not {value!r:.60}.")
    found: dict[str, Any] = {}
    for key, item in value.items():
        if not key.startswith("_"):
            name = one_of(key.strip().lower().replace("-", "_"), known, f"{where} has the unknown key")
            merge(found, {} if item is None else {name: item})
    return found


def merge(settings: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if key not in settings:
            settings[key] = value
        elif settings[key] != value:
            raise ConfigError(
                f"The job sets {key} twice, to {settings[key]!r:.60} and {value!r:.60}. Keep one."
            )


def _as_number(value: Any) -> float:
    """NaN, which lies in no range, for anything but a number or a number in quotes."""
    try:
        return float(value) if type(value) in (int, float, str) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def whole(least: int) -> Reader:
    def read(key: str, value: Any) -> int:
        # In quotes, 1.000 is a thousand in much of the world.
        grouped = isinstance(value, str) and re.search(r"\.\d{3}\s*$", value)
        if grouped or not least <= (found := _as_number(value)) <= MAX_WHOLE or found % 1:
            raise ConfigError(f"{key} is {value!r:.60}. Give a whole number from {least} to {MAX_WHOLE}.")
        return int(found)

    return read


def number(most: float = MAX_WHOLE) -> Reader:
    def read(key: str, value: Any) -> float:
        if not 0 <= (found := _as_number(value)) <= most:
            raise ConfigError(f"{key} is {value!r:.60}. Give a number from 0 to {most}, written like 0.5.")
        return float(found)

    return read


def text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ConfigError(f"{key} is {value!r:.100}. Give one line of text.")
    return value.strip()


def choice(*names: str, **aliases: str) -> Reader:
    """One of `names`, in any case and with any separator."""
    spellings = {name.replace("_", ""): name for name in names} | aliases

    def read(key: str, value: Any) -> str:
        spelt = re.sub(r"[-_\s]", "", value.lower()) if isinstance(value, str) else ""
        if spelt not in spellings:
            raise ConfigError(
                f"{key} is {value!r:.60}, which is not supported. Choose from {', '.join(names)}."
            )
        return spellings[spelt]

    return read
