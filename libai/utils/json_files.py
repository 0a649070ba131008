"""JSON from other people's files."""

import json
import os
from pathlib import Path
from typing import Any

from libai.errors import LibaiError
from libai.files import decode

MAX_BYTES = 256 << 20
_PLAIN_JSON = (
    "It must be one JSON object, with each key once, no comments, and no comma after the last entry."
)


def read_object(path: str | os.PathLike[str], error: type[LibaiError], typed: bool = False) -> dict[str, Any]:
    """The object in a file of UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    `typed` is for a file that people edit, where a repeated key is a mistake and a fresh copy is no remedy.
    """
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        text = decode(Path(path).read_bytes())
        if not isinstance(
            content := json.loads(text, object_pairs_hook=without_repeats if typed else None), dict
        ):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError, RecursionError) as problem:
        remedy = _PLAIN_JSON if typed else "Save or download it again."
        raise error(f"Cannot read {path}: {problem}. {remedy}") from None
    return content


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Left alone, `json` keeps the last of a repeated key's values."""
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return row
