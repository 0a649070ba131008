"""Filling this rank's shards from the chunks that overlap them, whatever layout wrote those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from libai.checkpoint import boxes
from libai.checkpoint.manifest import DTYPES, Chunk, Entry, Manifest
from libai.checkpoint.memory import Shard, as_bytes, in_parallel
from libai.checkpoint.outcome import DamagedCheckpointError
from libai.checkpoint.store import Store

_BUFFER_BUDGET = 128 << 20  # fewer threads read if the chunks are large


class _Read(NamedTuple):
    shard: Shard
    entry: Entry
    chunk: Chunk
    part: boxes.Box  # what the shard and the chunk have in common


def check_sizes(store: Store, manifest: Manifest) -> None:
    listing = store.list()
    for name, size in manifest.files.items():
        if (found := listing.get(name)) != size:
            state = "is missing" if found is None else f"has {found} bytes, not {size}"
            raise DamagedCheckpointError(f"{store.show(name)} {state}.")


class Reader:
    """Each shard's `key` names the stored tensor that it is to be filled from."""

    def __init__(self, store: Store, manifest: Manifest, shards: Sequence[Shard]) -> None:
        self._store = store
        self._reads = [
            _Read(shard, entry, chunk, part)
            for shard in shards
            for entry in [manifest.tensors[shard.key]]
            for chunk in entry.chunks
            if (part := boxes.overlap(chunk.box, shard.box)) is not None
        ]
        self._reads.sort(key=lambda read: (read.chunk.file, read.chunk.offset))
        largest = max((read.entry.bytes_in(read.chunk.box) for read in self._reads), default=1)
        # A tensor on a device is written through OneFlow, which takes calls from one thread at a time.
        on_host = all(isinstance(read.shard.array, np.ndarray) for read in self._reads)
        self._threads = min(4, _BUFFER_BUDGET // largest) if on_host else 1

    def verify(self) -> None:
        """Check the checksums and change nothing. Replicas leave their chunks to the first of them."""
        reads = [read for read in self._reads if read.shard.first_replica and read.chunk.xxh3 is not None]
        in_parallel(self._fetch, reads, self._threads)

    def fill(self) -> None:
        in_parallel(self._fill, self._reads, self._threads)

    def _fill(self, read: _Read) -> None:
        shard, entry, chunk, part = read
        index = boxes.within(part, shard.box)
        same = part == chunk.box and entry.dtype == shard.dtype
        if same and isinstance(shard.array, np.ndarray) and shard.array[index].flags.c_contiguous:
            self._fetch(read, shard.array[index])
        else:
            values = np.empty(boxes.shape_of(chunk.box), DTYPES[entry.dtype])
            self._fetch(read, values)
            shard.array[index] = values[boxes.within(part, chunk.box)]  # NumPy converts, rounding to nearest

    def _fetch(self, read: _Read, into: np.ndarray | None = None) -> None:
        chunk, buffer = read.chunk, None if into is None else as_bytes(into).data
        checksum = self._store.checksum(chunk.file, chunk.offset, read.entry.bytes_in(chunk.box), buffer)
        if chunk.xxh3 not in (None, checksum):
            where = self._store.show(chunk.file)
            raise DamagedCheckpointError(f"{where} fails its checksum in {read.shard.key}.")
