"""Saving from a copy of the state, while training goes on.

A thread cannot use OneFlow's collectives, so each rank leaves a receipt beside its data file, and rank 0's
thread commits once it has read them all.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from libai import parallel
from libai.checkpoint import boxes
from libai.checkpoint import manifest as manifests
from libai.checkpoint.catalog import RECEIPT
from libai.checkpoint.manifest import DTYPES, Manifest
from libai.checkpoint.memory import Shard, in_parallel
from libai.checkpoint.outcome import as_checkpoint_error, together
from libai.checkpoint.store import Store
from libai.checkpoint.writer import chunks_of
from libai.errors import CheckpointError
from libai.utils.memory import available_memory

_PATIENCE_SECONDS = 3600.0
_LINGER_SECONDS = 1.0


class Snapshot:
    """Memory for the copy. It is kept between saves, since new pages cost more than the copying does."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def reserve(self, shards: Sequence[Shard]) -> list[Shard]:
        """Unfilled shards like `shards`, which are in file order and therefore aligned. Collective."""
        size = sum(shard.nbytes for shard in shards)
        if size > len(self._buffer):
            self._buffer = np.empty(0, np.uint8)
        wanted = parallel.all_gather_array(np.array(0 if len(self._buffer) else size, np.int64))
        if wanted.any():
            on_host = wanted.reshape(parallel.get_num_nodes(), -1).sum(1).max()
            together(lambda: self._allocate(size, int(on_host)))
        copies, start = [], 0
        for shard in shards:
            array: Any = np.ndarray(boxes.shape_of(shard.box), DTYPES[shard.dtype], self._buffer.data, start)
            copies.append(replace(shard, array=array))
            start += shard.nbytes
        return copies

    def _allocate(self, size: int, on_host: int) -> None:
        if on_host > (free := available_memory()):
            raise CheckpointError(
                f"A background save needs {on_host / 2**30:.1f} GiB for its copy of the state, and "
                f"{free / 2**30:.1f} GiB are free. Set `train.checkpointer.background=False`."
            )
        if size > len(self._buffer):
            self._buffer = np.empty(size, np.uint8)

    @staticmethod
    def fill(copies: Sequence[Shard], blocks: Iterable[np.ndarray], chunk_bytes: int, at_once: bool) -> None:
        """`at_once` is for blocks that are mere views, so that listing them all takes no memory."""
        places = (copy.array[boxes.within(box, copy.box)] for copy, box in chunks_of(copies, chunk_bytes))
        pairs = zip(places, blocks, strict=True)
        if at_once:
            in_parallel(lambda pair: np.copyto(*pair), pairs)
        else:
            for place, block in pairs:
                np.copyto(place, block)


class BackgroundSave:
    """Runs `write` in a thread. On rank 0 it then calls `commit` with the shares of all `paths`' writers."""

    def __init__(
        self,
        store: Store,
        paths: Sequence[str],
        write: Callable[[], Manifest],
        commit: Callable[[list], None],
    ) -> None:
        self.error: CheckpointError | None = None
        self._store, self._paths, self._rank = store, paths, parallel.get_rank()
        self._written, self._given_up = threading.Event(), threading.Event()
        self._handling = sys.exc_info()[1]  # a save may itself be the answer to an exception
        # Not a daemon: a script that ends without wait() still gets its checkpoint.
        self._thread = threading.Thread(target=self._run, args=(write, commit), name="checkpoint")
        self._thread.start()

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def interrupted(self) -> bool:
        """Whether the caller is handling an exception that came after this save began."""
        return sys.exc_info()[1] not in (None, self._handling)

    def linger(self) -> None:
        self._thread.join(_LINGER_SECONDS)

    def join(self) -> None:
        """Collective. First the data files, since rank 0 would wait for a failed rank's receipt."""
        try:
            self._written.wait()
            together(self.check)
        except BaseException:
            self._given_up.set()
            raise
        finally:
            if self._written.is_set():
                self._thread.join()
        together(self.check)

    def _run(self, write: Callable[[], Manifest], commit: Callable[[list], None]) -> None:
        try:
            share = write()
            if 0 < self._rank < len(self._paths):
                self._store.publish(self._paths[self._rank] + RECEIPT, manifests.dumps(share))
            self._written.set()
            if self._rank == 0:
                commit([share, *map(self._await_receipt, self._paths[1:])])
        except Exception as error:
            self.error = as_checkpoint_error(error)
        finally:
            self._written.set()

    def _await_receipt(self, path: str) -> Manifest:
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.005
        while (data := self._store.read(path + RECEIPT, manifests.MAX_MANIFEST_BYTES)) is None:
            if self._given_up.wait(pause := min(2 * pause, 0.5)) or time.monotonic() > deadline:
                raise CheckpointError(f"{self._store.show(path)} was never finished.")
        return manifests.loads(data, self._store.show(path + RECEIPT), partial=True)
