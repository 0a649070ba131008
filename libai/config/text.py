"""Reading and replacing small text files, such as configs and results."""

import secrets
from pathlib import Path

from libai.errors import ConfigError
from libai.files import open_text

MAX_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """A YAML or JSON config, which may have at most `MAX_BYTES`."""
    with open_text(path, ConfigError) as file:
        text = file.read(MAX_BYTES + 1)
        if max(len(text), path.stat().st_size) > MAX_BYTES:
            raise ConfigError(f"{path} is over 1 MiB, the limit for a config. Keep data in files of its own.")
    if "\0" in text:
        raise ConfigError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
