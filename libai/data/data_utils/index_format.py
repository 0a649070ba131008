"""The bytes of an `.idx` file, in Megatron's current layout ("mmap") and its older one ("lazy", "cached").

    mmap  header, int32 lengths [N], int64 starts in bytes [N], int64 first sequences of documents [D]
    old   header, int64 0 .. N, int64 starts in tokens [N + 1], int64 lengths [N], the same documents [D]

N counts the sequences, and D the documents plus one. Everything is little endian, and nothing is aligned.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

VERSION = 1
_MAGIC, _OLD_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, N, D
_OLD_HEADER = struct.Struct("<8s6Q")  # magic, version, type, bytes a token, N, N again, D
# 6 and 7 are floating point.
_TYPES = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
_BLOCK = 1 << 18  # entries handled at once, which keeps memory flat


class BadIndex(Exception):
    """The message says what is wrong with the file, and reads on from its name."""


class Index(NamedTuple):
    dtype: np.dtype
    sizes: np.ndarray
    starts: np.ndarray
    unit: int  # what one token adds to `starts`
    doc_idx: np.ndarray
    num_tokens: int


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((start, array[start : start + _BLOCK]) for start in range(0, len(array), _BLOCK))


def read_index(data: np.ndarray) -> Index:
    """Views into the file's bytes. The header's counts are held to the file's size before they are used."""
    head = data[: _OLD_HEADER.size].tobytes()
    old = head.startswith(_OLD_MAGIC)
    header = _OLD_HEADER if old else _HEADER
    if not old and not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise BadIndex(f"is not a Megatron index: it begins with {head[:9]!r}")
    if len(head) < header.size:
        raise BadIndex(f"is cut short: it has {len(data)} bytes, and its header alone takes {header.size}")
    _, version, code, *counts, boundaries = header.unpack_from(head)
    if version != VERSION:
        raise BadIndex(f"has format version {version}, and LiBai reads {VERSION}")
    if code not in _TYPES:
        raise BadIndex(f"has the type code {code}, which stands for no integer type")
    dtype, count = _TYPES[code], counts[-1]
    if old and counts != [dtype.itemsize, count, count]:
        raise BadIndex("does not describe flat sequences of tokens")
    columns = [(8, count + 1), (8, count + 1), (8, count)] if old else [(4, count), (8, count)]
    columns.append((8, boundaries))
    expected = header.size + sum(width * length for width, length in columns)
    # A multimodal set ends in a byte for each sequence, and no flag says so.
    if len(data) not in (expected, expected if old else expected + count):
        raise BadIndex(
            f"has {len(data):,} bytes, but the {count:,} sequences and {boundaries - 1:,} documents that it "
            f"claims take {expected:,}"
        )
    arrays, offset = [], header.size
    for width, length in columns:
        arrays.append(data[offset : offset + width * length].view(f"<i{width}"))
        offset += width * length
    sizes, starts, unit = (arrays[2], arrays[1][:-1], 1) if old else (arrays[0], arrays[1], dtype.itemsize)
    # Megatron's writer leaves one boundary if `end_document` is never called.
    doc_idx = np.arange(count + 1) if boundaries == 1 and arrays[-1][0] == 0 else arrays[-1]
    if not len(doc_idx) or (doc_idx[0], doc_idx[-1]) != (0, count) or not is_sorted(doc_idx):
        raise BadIndex(f"has document boundaries that do not rise from 0 to its {count:,} sequences")
    return Index(dtype, sizes, starts, unit, doc_idx, _count_tokens(sizes, starts, unit))


def is_sorted(array: np.ndarray) -> bool:
    return all((block >= array[start : start + len(block)]).all() for start, block in blocks(array[1:]))


def _count_tokens(sizes: np.ndarray, starts: np.ndarray, unit: int) -> int:
    total = 0
    for first, block in blocks(sizes):
        ends = total + np.cumsum(block, dtype=np.int64)
        wrong = (block < 0) | (ends < 0) | (starts[first : first + len(block)] != (ends - block) * unit)
        if wrong.any():
            raise BadIndex(f"gives sequence {first + wrong.argmax():,} an impossible length or start")
        total = int(ends[-1])
    return total


def write_index(
    stream: IO[bytes], dtype: np.dtype, sizes: np.ndarray, doc_idx: np.ndarray, old: bool
) -> None:
    code, count = next(code for code, known in _TYPES.items() if known == dtype), len(sizes)

    def column(kind: str, array: Any) -> None:
        for _, block in blocks(array):
            stream.write(np.asarray(block, kind).tobytes())

    def starts(unit: int) -> int:
        total = 0
        for _, block in blocks(sizes):
            ends = total + np.cumsum(block, dtype=np.int64)
            column("<i8", (ends - block) * unit)
            total = int(ends[-1])
        return total

    if old:
        stream.write(_OLD_HEADER.pack(_OLD_MAGIC, VERSION, code, dtype.itemsize, count, count, len(doc_idx)))
        column("<i8", range(count + 1))
        total = starts(1)
        column("<i8", [total])
        column("<i8", sizes)
    else:
        stream.write(_HEADER.pack(_MAGIC, VERSION, code, count, len(doc_idx)))
        column("<i4", sizes)
        starts(dtype.itemsize)
    column("<i8", doc_idx)
