"""Tokenize text once, into a file that every rank maps into memory.

A token file is a 64-byte header (`_HEADER`) and then the ids, little endian.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from libai.errors import DataError
from libai.files import cache_folder
from libai.tokenizer import PreTrainedTokenizer
from libai.utils.text_files import PathLike, TextFile, find_text, read_text

logger = logging.getLogger(__name__)

_MAGIC, _VERSION = b"LIBAITOK", 1
_HEADER = struct.Struct("<8sIIQ32s8x")  # magic, version, bytes an id, ids, SHA-256 of the ids


class Tokens(NamedTuple):
    ids: np.ndarray
    checksum: str


def load_tokens(path: PathLike | None, tokenizer: PreTrainedTokenizer) -> Tokens:
    """The tokens of a file or folder, from the cache if text and tokenizer are unchanged."""
    files = find_text(path)
    key = _key(files, tokenizer)
    target = cache_folder() / "tokens" / f"{key}.tokens"
    try:
        if tokens := _read(target):
            return tokens
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if tokens := _read(target):  # another rank was first
                return tokens
            if target.exists():
                logger.warning(f"The token file {target} is damaged, and is being made again.")
            logger.info(f"Tokenizing {path or files[0]} into {target}")
            partial = target.with_suffix(".partial")
            try:
                _write(partial, files, tokenizer)
                if _key(files, tokenizer) != key:
                    raise DataError(
                        f"{path} changed while it was being read. Start again once it is complete."
                    )
                os.replace(partial, target)
            finally:
                partial.unlink(missing_ok=True)
            if tokens := _read(target):
                return tokens
            raise OSError("it does not read back as written")
    except OSError as error:
        raise DataError(
            f"Cannot keep the token file {target}: {error.strerror or error}. Set LIBAI_CACHE to a writable "
            "folder with free space."
        ) from None


def _key(files: list[TextFile], tokenizer: PreTrainedTokenizer) -> str:
    digest = hashlib.sha256(f"{_VERSION} {tokenizer.fingerprint}".encode())
    for file in files:
        digest.update(file.digest())
    # How the text begins in tokens also shows most edits to the code of a user's tokenizer.
    digest.update(_encode(files[0], next(files[0].pieces(), "")[:10_000], tokenizer).astype("<i8").tobytes())
    return digest.hexdigest()[:32]


def _encode(file: TextFile, text: str, tokenizer: PreTrainedTokenizer) -> np.ndarray:
    try:
        ids = tokenizer.encode_corpus(text)
    except DataError as error:
        raise DataError(f"In {file}: {error}") from None
    if ids.size and not 0 <= ids.min() <= ids.max() < len(tokenizer):
        raise DataError(
            f"In {file}: {type(tokenizer).__name__} gave token ids from {ids.min()} to {ids.max()}, beyond "
            f"its vocabulary of {len(tokenizer)}. Correct its vocab_size."
        )
    return ids


def _encode_all(files: list[TextFile], tokenizer: PreTrainedTokenizer) -> Iterator[np.ndarray]:
    for file, pieces in read_text(files):
        ids = None
        for piece in pieces:
            ids = _encode(file, piece, tokenizer)
            yield ids
        if tokenizer.append_eod and ids is not None:
            yield np.array([tokenizer.eod_token_id])


def _write(path: Path, files: list[TextFile], tokenizer: PreTrainedTokenizer) -> None:
    width = np.min_scalar_type(len(tokenizer) - 1).itemsize
    digest, count = hashlib.sha256(), 0
    with path.open("wb") as stream:
        stream.seek(_HEADER.size)
        for ids in _encode_all(files, tokenizer):
            data = ids.astype(f"<u{width}").tobytes()
            stream.write(data)
            digest.update(data)
            count += len(ids)
        stream.seek(0)
        stream.write(_HEADER.pack(_MAGIC, _VERSION, width, count, digest.digest()))


def _read(path: Path) -> Tokens | None:
    """None unless the file is there and whole."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        header = stream.read(_HEADER.size)
        if len(header) < _HEADER.size:
            return None
        magic, version, width, count, checksum = _HEADER.unpack(header)
        digest = hashlib.sha256()
        while block := stream.read(1 << 20):
            digest.update(block)
        expected = (_MAGIC, _VERSION, digest.digest(), stream.tell() - _HEADER.size)
        if (magic, version, checksum, width * count) != expected or width not in (1, 2, 4):
            return None
        # Mapped from the start and as a plain array: an empty corpus maps too, and slicing is quicker.
        data = np.asarray(np.memmap(stream, np.uint8, "r"))
    return Tokens(data[_HEADER.size :].view(f"<u{width}"), checksum.hex())
