"""Read a file or folder as clean text, a piece at a time, however it was saved."""

from __future__ import annotations

import codecs
import hashlib
import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from libai.config.text import marked_encoding
from libai.errors import DataError

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
_PIECE = 1 << 20
MAX_LINE = 1 << 25  # characters
_BINARY = "has NUL bytes, so it is binary, compressed, or UTF-16 without a byte-order mark"


@dataclass(frozen=True)
class TextFile:
    """A file of text. No path stands for the language reference that comes with Python."""

    path: Path | None

    def __str__(self) -> str:
        return "Python's language reference" if self.path is None else str(self.path)

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        if self.path is None:
            from pydoc_data.topics import topics

            yield io.BytesIO("\n".join(topics[name] for name in sorted(topics)).encode())
            return
        try:
            with self.path.open("rb") as stream:
                yield stream
        except OSError as error:
            raise DataError(f"Cannot read {self}: {error.strerror}.") from None

    def is_binary(self) -> bool:
        with self._open() as stream:
            head = stream.read(8192)
        return b"\0" in head and marked_encoding(head)[1] == "utf-8"

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        with self._open() as stream:
            while block := stream.read(_PIECE):
                digest.update(block)
        return digest.digest()

    def pieces(self) -> Iterator[str]:
        """The text with "\\n" for line ends, cut between lines or words at places set by the text alone."""
        rest = ""
        for text in self._decoded():
            rest += text
            while len(rest) > _PIECE:
                cut = rest.rfind("\n", 0, _PIECE) + 1 or max(rest.rfind(" ", 0, _PIECE), 0) or _PIECE
                yield rest[:cut]
                rest = rest[cut:]
        if rest:
            yield rest

    def lines(self) -> Iterator[str]:
        """The lines, without their ends."""
        rest, count = "", 0
        for text in self._decoded():
            first, *others = text.split("\n")
            if len(rest := rest + first) > MAX_LINE:
                raise DataError(f"{self}, line {count + 1}: over {MAX_LINE:,} characters long. Split it.")
            for line in others:
                yield rest
                rest, count = line, count + 1
        if rest:
            yield rest

    def _decoded(self) -> Iterator[str]:
        line = 1
        with self._open() as stream:
            mark, encoding = marked_encoding(stream.read(4))
            stream.seek(len(mark))
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            while True:
                block = stream.read(_PIECE)
                try:
                    text = decoder.decode(block, final=not block)
                except UnicodeDecodeError as error:
                    offset = stream.tell() - len(error.object) + error.start
                    before = error.object[: error.start].decode(encoding)
                    line += (
                        io.IncrementalNewlineDecoder(None, translate=True).decode(before, True).count("\n")
                    )
                    raise DataError(
                        f"{self} is not valid {encoding.upper()}: byte 0x{error.object[error.start]:02x} at "
                        f"offset {offset}, in line {line}. Save it as UTF-8, as with `iconv -f cp1252 -t utf-8`."
                    ) from None
                line += text.count("\n")
                yield text
                if not block:
                    return


def find_text(path: PathLike | None) -> list[TextFile]:
    """The file itself, or the text files under a folder in sorted order."""
    if path is None:
        return [TextFile(None)]
    if not isinstance(path, str | os.PathLike) or path == "":
        raise DataError(f"path={path!r} must name one text file or folder. Write a numeric name as ./{path}.")
    root = Path(os.path.expanduser(path))
    try:
        if root.is_dir():
            files = list(_walk(root, set()))
            if not files:
                raise DataError(f"The folder {root} holds no text files. Check the path.")
            return files
        if not root.exists():
            raise DataError(f"There is no text file or folder at {root.absolute()}. Check the path.")
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not root.is_file():
        raise DataError(f"{root} is a pipe or device, which cannot be read twice. Save the text to a file.")
    if TextFile(root).is_binary():
        raise DataError(f"{root} {_BINARY}. Unpack it, or save it as UTF-8 text.")
    return [TextFile(root)]


def _walk(folder: Path, seen: set[Path]) -> Iterator[TextFile]:
    if folder.resolve() in seen:  # reached again through a link
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir():
            yield from _walk(path, seen)
        elif not path.is_file():
            logger.warning(f"Skipping {path}: it is a broken link or not a regular file.")
        elif TextFile(path).is_binary():
            logger.warning(f"Skipping {path}: it {_BINARY}.")
        else:
            yield TextFile(path)


def read_text(files: list[TextFile]) -> Iterator[tuple[TextFile, Iterator[str]]]:
    """Each file with its pieces. All but the last end in a newline, so that words do not run together."""
    for file in files:
        yield file, file.pieces() if file is files[-1] else _ending_in_newline(file.pieces())


def _ending_in_newline(pieces: Iterator[str]) -> Iterator[str]:
    piece = "\n"
    for piece in pieces:
        yield piece
    if not piece.endswith("\n"):
        yield "\n"
