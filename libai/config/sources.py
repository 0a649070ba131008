"""The Python source behind a config, so that objects without an import path can be saved by reference to it.

A load keeps a copy of each config file that it runs, and notes at which key each object stood. A saved config holds
those copies and names the keys. Loading it runs the copies, not today's files, and takes the objects from there.
"""

import contextlib
import hashlib
import re
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from libai.config.names import import_path
from libai.config.nodes import restore_callables, unresolved
from libai.config.object_state import PLAIN, state_digest
from libai.errors import ConfigError
from libai.files import decode


@dataclass
class SourceFile:
    text: str
    imports: dict[str, str] = field(default_factory=dict)  # the config file that each import led to


@dataclass(eq=False)
class Sources:
    """The files that one load of the config `path` ran. A file that is already here is never read from disk."""

    path: Path
    files: dict[Path, SourceFile] = field(default_factory=dict)

    def text(self, path: Path) -> str:
        if path in self.files:
            return self.files[path].text
        try:
            # Bytes that are not UTF-8 are kept as they are, since a coding line may explain them to Python.
            return decode(path.read_bytes(), "surrogateescape")
        except (OSError, UnicodeError) as error:
            raise ConfigError(
                f"Cannot read the config {path}: {getattr(error, 'strerror', error)}."
            ) from None

    def is_file(self, path: Path) -> bool:
        return path in self.files or path.is_file()

    def is_dir(self, path: Path) -> bool:
        return path.is_dir() or any(path in file.parents for file in self.files)

    def imported(self, importer: Path, name: str) -> Path | None:
        """The config file that `name` stood for when `importer` first imported it."""
        found = self.files[importer].imports.get(name)
        return None if found is None else Path(found)

    def as_data(self) -> dict[str, Any]:
        files = {str(path): dict(imports=file.imports, text=file.text) for path, file in self.files.items()}
        return dict(path=str(self.path), files=files)

    @classmethod
    def from_data(cls, data: Any) -> "Sources":
        files = {
            Path(path): SourceFile(str(file["text"]), {name: str(to) for name, to in file["imports"].items()})
            for path, file in data["files"].items()
        }
        return cls(Path(data["path"]), files)

    def digest(self) -> str:
        """Of the texts alone, because the files may lie elsewhere on another host."""
        return hashlib.sha256(ascii([file.text for file in self.files.values()]).encode()).hexdigest()[:16]


class Origin(NamedTuple):
    """Where a config built an object, and a digest of the object's state at that time."""

    sources: Sources
    key: str
    state: str


_running: ContextVar[Sources | None] = ContextVar("running", default=None)
_origins: dict[int, Origin] = {}
_kept_alive: list[Any] = []  # objects that take no weak reference, so that their id is never another's


def running() -> Sources | None:
    """The sources of the load in progress. A config that loads another config adds to them."""
    return _running.get()


@contextlib.contextmanager
def recording(sources: Sources) -> Iterator[None]:
    token = _running.set(sources)
    try:
        yield
    finally:
        _running.reset(token)


def origin_of(value: Any) -> Origin | None:
    return _origins.get(id(value))


def note_objects(values: Mapping[str, Any], sources: Sources) -> dict[str, Any]:
    """Note the origin of each object in `values` that has no import path. Returns those objects by key."""
    for value in values.values():
        restore_callables(value)
    found = {key: item for name, value in values.items() for key, item in _objects(value, name)}
    for key, item in reversed(found.items()):  # An object that stands at several keys is known by the first.
        if id(item) not in _origins:
            try:
                weakref.finalize(item, _origins.pop, id(item), None)
            except TypeError:
                _kept_alive.append(item)
        _origins[id(item)] = Origin(sources, key, state_digest(item))
    return found


def root_of(key: str) -> str:
    """The top-level name that a key of `note_objects` begins with."""
    return re.split(r"[.\[]", key, maxsplit=1)[0]


def _objects(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    value = unresolved(value)
    if isinstance(value, dict):
        for name, item in value.items():
            plain = isinstance(name, str) and name.isidentifier()
            yield from _objects(item, f"{key}.{name}" if plain else f"{key}[{name!r}]")
    elif type(value) in (list, tuple):
        for index, item in enumerate(value):
            yield from _objects(item, f"{key}[{index}]")
    elif type(value) not in PLAIN and not isinstance(value, Path) and not import_path(value):
        yield key, value
