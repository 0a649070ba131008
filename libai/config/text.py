"""Config files as text, however an editor saved them."""

import codecs
import importlib.util
import os
from pathlib import Path

from libai.errors import ConfigError

MAX_BYTES = 1 << 20
# UTF-32 LE comes first because its mark begins with that of UTF-16 LE.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}


def marked_encoding(head: bytes) -> tuple[bytes, str]:
    """The byte order mark that a file begins with, if any, and the encoding of what follows it."""
    return next((mark, name) for mark, name in _MARKS.items() if head.startswith(mark))


def read_text(path: Path, python: bool = False) -> str:
    """UTF-8, or what a byte order mark (or a Python file's coding line) declares."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if python else MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if not python and len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path} is over 1 MiB, the limit for a YAML config. Keep data in files of its own."
        )
    mark, encoding = marked_encoding(data)
    try:
        text = data[len(mark) :].decode(encoding)
    except UnicodeDecodeError as error:
        if python:
            try:
                return importlib.util.decode_source(data)
            except (SyntaxError, UnicodeDecodeError):
                pass
        line = error.object[: error.start].decode(encoding).count("\n") + 1
        raise ConfigError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ConfigError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
