"""JSON from other people's files."""

import json
import os
from pathlib import Path
from typing import Any

from libai.errors import LibaiError
from libai.files import decode

MAX_BYTES = 256 << 20


def read_object(path: str | os.PathLike[str], error: type[LibaiError]) -> dict[str, Any]:
    """The object in a file of UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        if not isinstance(content := json.loads(decode(Path(path).read_bytes())), dict):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError, RecursionError) as problem:
        raise error(f"Cannot read {path}: {problem}. Save or download it again.") from None
    return content


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Left alone, `json` keeps the last of a repeated key's values."""
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return row
