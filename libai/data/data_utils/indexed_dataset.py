"""Read and write token files: `<prefix>.bin` holds the ids end to end, and `<prefix>.idx` says where."""

from __future__ import annotations

import bisect
import hashlib
import logging
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from libai.config.nodes import nearest
from libai.data.data_utils.index_format import BadIndex, blocks, is_sorted, read_index, write_index
from libai.errors import ConfigError, DataError
from libai.utils.text_files import PathLike

logger = logging.getLogger(__name__)

IMPLEMENTATIONS = ("mmap", "lazy", "cached")
_MAKE = "tools/preprocess_data.py"


def get_indexed_dataset(
    data_prefix: PathLike, data_impl: str = "infer", skip_warmup: bool = True
) -> IndexedDataset:
    """Open `<data_prefix>.bin` and `.idx`. Every format is mapped into memory, and told by its header."""
    if data_impl not in (*IMPLEMENTATIONS, "infer"):
        raise ConfigError(f"data_impl={data_impl!r} must be one of {', '.join(IMPLEMENTATIONS)} and infer.")
    if not skip_warmup:
        logger.info("skip_warmup=False has no effect: tokens are read when a sample needs them.")
    return IndexedDataset(data_prefix)


class IndexedDataset:
    """Sequences of token ids, grouped into documents.

    `tokens` has all ids end to end, `sizes` each sequence's length, and `doc_idx` the first sequence of each
    document and then the end of the last. All are read-only views of the files.
    """

    def __init__(self, prefix: PathLike) -> None:
        self.prefix = find_prefix(prefix)
        idx, data = f"{self.prefix}.idx", f"{self.prefix}.bin"
        remedy = f"Copy both files again, or make them again with {_MAKE}."
        try:
            self._index = index = read_index(_map_path(idx))
        except BadIndex as error:
            raise DataError(f"{idx} {error}. {remedy}") from None
        raw, expected = _map_path(data), index.num_tokens * index.dtype.itemsize
        if len(raw) != expected:
            raise DataError(f"{data} has {len(raw):,} bytes, but {idx} describes {expected:,}. {remedy}")
        self.dtype, self.sizes, self.doc_idx = index.dtype, index.sizes, index.doc_idx
        self.tokens = raw.view(index.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, such as omegaconf makes of a config's values, maps the files again and does not read them.
        return (
            type(self),
            (self.prefix,),
            {} if self.doc_idx is self._index.doc_idx else {"doc_idx": self.doc_idx},
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int | slice) -> Any:
        """A sequence, or a list of them."""
        if isinstance(index, slice):
            return [self.get(number) for number in range(len(self))[index]]
        return self.get(index)

    def get(self, idx: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        """`length` tokens of a sequence, from `offset`; by default all the rest."""
        size, start = int(self.sizes[idx]), int(self._index.starts[idx]) // self._index.unit
        stop = size if length is None else offset + length
        if not 0 <= offset <= stop <= size:
            raise IndexError(f"Sequence {idx} has {size} tokens, so it has none from {offset} to {stop}.")
        return self.tokens[start + offset : start + stop]

    def get_doc_idx(self) -> np.ndarray:
        return self.doc_idx

    def set_doc_idx(self, doc_idx: Any) -> None:
        """Choose the documents that data sets built from now on will read, such as a slice of `doc_idx`."""
        doc_idx = np.asarray(doc_idx, np.int64)
        if not len(doc_idx) or not is_sorted(doc_idx) or doc_idx[0] < 0 or doc_idx[-1] > len(self):
            raise DataError(f"doc_idx must be rising sequence numbers from 0 to {len(self)}.")
        self.doc_idx = doc_idx

    def token_offsets(self, sequences: np.ndarray) -> np.ndarray:
        """Where in `tokens` these sequences begin. The number after the last gives the end."""
        offsets = np.full(len(sequences), len(self.tokens))
        inside = sequences < len(self)
        offsets[inside] = self._index.starts[sequences[inside]] // self._index.unit
        return offsets

    def starts_between(self, start: int, stop: int) -> np.ndarray:
        """The places in `tokens`, after `start` and before `stop`, at which a sequence begins."""
        starts, unit = self._index.starts, self._index.unit
        # np.searchsorted would first copy the whole array, because it is not aligned.
        return (
            starts[bisect.bisect_right(starts, start * unit) : bisect.bisect_left(starts, stop * unit)]
            // unit
        )

    @property
    def fingerprint(self) -> str:
        """A hash of the counts and of 64 evenly spaced excerpts. Hashing it all would delay every start."""
        digest = hashlib.sha256()
        for array in (self.tokens, self.sizes, self._index.doc_idx):
            digest.update(struct.pack("<Q", len(array)))
            for start in range(0, len(array), max(1024, len(array) // 64)):
                digest.update(array[start : start + 1024].astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def find_prefix(prefix: PathLike | None) -> str:
    """The path that both files begin with. The name of either file stands for it."""
    if not isinstance(prefix, str | os.PathLike) or prefix == "":
        raise DataError(
            f"data_prefix={prefix!r} names no token files. Make them with {_MAKE}, and give their path without "
            ".bin, as in dataloader.train.dataset.0.data_prefix=data/web_text_document."
        )
    path = os.path.expanduser(prefix)
    if path.endswith((".bin", ".idx")) and not os.path.exists(f"{path}.idx"):
        path = path[:-4]
    if missing := [f"{path}.{end}" for end in ("bin", "idx") if not os.path.isfile(f"{path}.{end}")]:
        folder = Path(path) if os.path.isdir(path) else Path(path).parent
        close = nearest(path, {str(file)[:-4] for file in folder.glob("*.idx")} - {path})
        hint = f"Did you mean data_prefix={close}?" if close else f"Make token files with {_MAKE}."
        raise DataError(f"There is no token file {' or '.join(map(os.path.abspath, missing))}. {hint}")
    return path


def _map(stream: IO[bytes]) -> np.ndarray:
    # An empty file cannot be mapped, and a plain array slices faster than np.memmap.
    return (
        np.asarray(np.memmap(stream, np.uint8, "r")) if stream.seek(0, os.SEEK_END) else np.zeros(0, np.uint8)
    )


def _map_path(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as stream:
            return _map(stream)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def make_builder(
    out_file: PathLike, impl: str = "mmap", vocab_size: int | None = None
) -> IndexedDatasetBuilder:
    """A writer of `out_file`, the `.bin`. As in Megatron, "mmap" has 16-bit ids for a vocabulary under 65,500."""
    if impl not in IMPLEMENTATIONS:
        raise ConfigError(f"impl={impl!r} must be one of {', '.join(IMPLEMENTATIONS)}.")
    narrow = impl == "mmap" and vocab_size is not None and vocab_size < 65500
    return IndexedDatasetBuilder(out_file, np.dtype("<u2" if narrow else "<i4"), old_index=impl != "mmap")


class IndexedDatasetBuilder:
    """Writes in constant memory. Neither file appears, or replaces an earlier one, before `finalize`."""

    def __init__(self, out_file: PathLike, dtype: np.dtype, old_index: bool = False) -> None:
        self.path, self.dtype, self._old_index = Path(out_file), dtype, old_index
        self._count = self._ended = 0  # sequences, and how many of them are in ended documents
        self._partials: list[Path] = []
        self._streams: list[IO[bytes]] = []
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._data = self._open_partial(self.path)
            self._sizes, self._doc_idx = (tempfile.TemporaryFile(dir=self.path.parent) for _ in range(2))  # noqa: SIM115
            self._streams += [self._sizes, self._doc_idx]
        self.end_document()  # the first boundary is 0

    def add_item(self, tensor: Any) -> None:
        """Add a sequence of ids: a list, an array or a tensor."""
        ids = np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
        with self._writing():
            self._write_ids(ids)
            self._sizes.write(struct.pack("<i", ids.size))
        self._count += 1

    def end_document(self) -> None:
        with self._writing():
            self._doc_idx.write(struct.pack("<q", self._count))
        self._ended = self._count

    def merge_file_(self, prefix: PathLike) -> None:
        """Add all documents of other token files."""
        other = IndexedDataset(prefix)
        self._end_open_document()
        with self._writing():
            for _, block in blocks(other.tokens):
                self._write_ids(block)
            for _, block in blocks(other.sizes):
                self._sizes.write(block.astype("<i4").tobytes())
            for _, block in blocks(other.doc_idx[1:]):
                self._doc_idx.write((block + self._count).astype("<i8").tobytes())
        self._count = self._ended = self._count + len(other)

    def finalize(self, index_file: PathLike) -> None:
        self._end_open_document()
        with self._writing():
            index = self._open_partial(Path(index_file))
            sizes, doc_idx = _map(self._sizes).view("<i4"), _map(self._doc_idx).view("<i8")
            write_index(index, self.dtype, sizes, doc_idx, self._old_index)
            for stream in (self._data, index):
                stream.flush()
                os.fsync(stream.fileno())
            # The index goes first and comes last, so a kill never leaves an old one beside new tokens.
            Path(index_file).unlink(missing_ok=True)
            for partial, target in zip(self._partials, (self.path, index_file), strict=True):
                partial.replace(target)
        self.close()

    def close(self) -> None:
        """Remove whatever `finalize` has not put in place."""
        for stream in self._streams:
            with suppress(OSError):  # a full disk fails again here
                stream.close()
        for partial in self._partials:
            partial.unlink(missing_ok=True)
        self._streams, self._partials = [], []

    def _end_open_document(self) -> None:
        if self._ended < self._count:
            self.end_document()

    def _write_ids(self, ids: np.ndarray) -> None:
        stored = ids.astype(self.dtype)
        if ids.ndim != 1 or (stored != ids).any():
            raise DataError(
                f"{self.path} takes flat sequences of ids that fit {self.dtype.name}, not one of shape {ids.shape} "
                f"with ids from {ids.min(initial=0)} to {ids.max(initial=0)}. Check it, and the vocab_size."
            )
        self._data.write(stored.tobytes())

    def _open_partial(self, target: Path) -> IO[bytes]:
        partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
        self._streams.append(partial.open("wb"))
        self._partials.append(partial)
        return self._streams[-1]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            raise DataError(f"Cannot write {self.path}: {error.strerror}. Choose another folder.") from None
