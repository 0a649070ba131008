"""Bringing whole tensors to rank 0, one chunk at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from libai import parallel
from libai.checkpoint import boxes
from libai.checkpoint.manifest import DTYPES
from libai.checkpoint.memory import Shard, as_bytes
from libai.checkpoint.writer import chunks_of, in_file_order
from libai.parallel.shards import read_local, wait_for_ops
from libai.runtime import flow


class Consolidation:
    """Every rank builds one from its own shards, and then runs `blocks()` to its end."""

    def __init__(self, own: Sequence[Shard], chunk_bytes: int) -> None:
        self._own = {shard.key: shard for shard in own}
        self._chunk_bytes = chunk_bytes
        self._holders: dict[str, list[tuple[int, boxes.Box]]] = defaultdict(list)
        whole = {}
        for rank, shards in enumerate(parallel.all_gather_py_object([replace(s, array=None) for s in own])):
            for shard in shards:
                self._holders[shard.key].append((rank, shard.box))
                whole[shard.key] = replace(shard, box=boxes.whole(shard.shape))
        self._whole = in_file_order(whole.values())
        self.shards = self._whole if parallel.is_main_process() else []

    def blocks(self) -> Iterator[np.ndarray]:
        """On rank 0, the values of `chunks_of(self.shards)`. Other ranks send theirs and yield nothing."""
        rank = parallel.get_rank()
        for shard, box in chunks_of(self._whole, self._chunk_bytes):
            parts = [(at, boxes.overlap(box, held)) for at, held in self._holders[shard.key]]
            found = [(at, part) for at, part in parts if part is not None]
            if rank:
                for part in (part for at, part in found if at == rank):
                    self._send(self._take(shard, part, 0))
            elif [part for _, part in found] == [box]:
                yield self._take(shard, box, found[0][0])
            else:
                block = np.empty(boxes.shape_of(box), DTYPES[shard.dtype])
                for at, part in found:
                    block[boxes.within(part, box)] = self._take(shard, part, at)
                yield block

    def _take(self, shard: Shard, part: boxes.Box, sender: int) -> np.ndarray:
        """`part` from `sender`, or from this rank's own memory if that is 0."""
        if not sender:
            own = self._own[shard.key]
            return own.array[boxes.within(part, own.box)]
        size = flow.Size([boxes.volume(part) * shard.itemsize])
        data = flow.comm.recv(sender, shape=size, dtype=flow.uint8, device=flow.device("cpu"))
        return read_local(data).view(DTYPES[shard.dtype]).reshape(boxes.shape_of(part))

    @staticmethod
    def _send(values: np.ndarray) -> None:
        flow.comm.send(flow.from_numpy(as_bytes(values)), 0, send_meta=False)
        wait_for_ops()  # or else the queue would hold a copy of every chunk
