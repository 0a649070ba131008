"""What the layers know about the micro-batch that is passing through them, and what they report back."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from libai import parallel
from libai.errors import DataError
from libai.kernels import DropoutKey
from libai.parallel import shards
from libai.runtime import flow


@dataclass
class MicroBatch:
    fields: Mapping[str, Any]
    seed: int = 0
    # The global number of the first row, as a tensor on the placement that is asked for.
    first_sample: Callable[[Any], flow.Tensor] | None = None
    # The update's scored tokens per micro-batch, as `scored_per_micro_batch` names them.
    scored: Mapping[str, Any] = field(default_factory=dict)
    num_in_update: int = 1
    number: int = 0  # that of the first row, in eager mode
    original_of: Callable[[flow.Tensor], flow.Tensor] = lambda x: x  # a graph copies some inputs
    recomputed: int = 0  # blocks so far that will be run again
    draws: int = 0  # random draws so far: each gets a stream of its own
    faults: list[tuple[str, flow.Tensor]] = field(default_factory=list)  # a message, and how often it applies
    token_counts: list[tuple[flow.Tensor, flow.Tensor]] = field(default_factory=list)  # a mean, and its count

    @contextlib.contextmanager
    def activate(self) -> Iterator["MicroBatch"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def next_stream(self) -> int:
        self.draws += 1
        return zlib.crc32(f"{self.seed} {self.draws}".encode()) >> 1


# A context variable, because the pipeline runner interleaves micro-batches as greenlets.
_current: ContextVar[MicroBatch | None] = ContextVar("micro_batch", default=None)


def current_micro_batch() -> MicroBatch | None:
    return _current.get()


def count_rows(fields: Mapping[str, Any]) -> int:
    return next((v.shape[0] for v in fields.values() if isinstance(v, flow.Tensor) and v.ndim), 1)


def dropout_key(x: flow.Tensor) -> DropoutKey:
    """Names the next mask by seed, sample and call."""
    micro = current_micro_batch()
    if micro is not None and micro.first_sample is not None and x.is_global:
        rows = count_rows(micro.fields)
        return DropoutKey(
            micro.first_sample(x.placement), 1 if x.shape[0] % rows else rows, micro.next_stream()
        )
    # Outside a training step there is no sample number, so draw one. It is an op: a graph draws anew each run.
    where = (
        dict(device=x.device)
        if x.is_local
        else dict(placement=x.placement, sbp=[flow.sbp.broadcast] * len(x.sbp))
    )
    return DropoutKey(flow.randint(0, 2**24, (1,), **where), 1, 0)


def within_range(ids: flow.Tensor, size: int, what: str, *, allow_negative: bool = False) -> flow.Tensor:
    """`ids`, made safe to index with. One that was not ends the run, where OneFlow would abort or read zeros."""
    micro = current_micro_batch()
    if micro is None and ids.is_lazy:
        return ids
    safe = flow.clamp(ids, min=None if allow_negative else 0, max=size - 1)
    count = (safe != ids).to(flow.float32).sum()
    message = f"{what} is outside the vocabulary of {size} entries (0 to {size - 1})"
    if micro is not None:
        micro.faults.append((message, count))
    elif shards.local_slices(count) is not None and shards.read_local(count).any():
        raise DataError(f"{message}.")
    return safe


def numbers_on(placement: Any, values: Sequence[float], dtype: Any) -> flow.Tensor:
    sbp = [flow.sbp.broadcast] * placement.ranks.ndim
    return shards.from_local(flow.tensor(values, dtype=dtype), (len(values),), placement, sbp)


def scored_per_micro_batch(batches: Sequence[Mapping[str, Any]], micro_batches: int) -> dict[str, float]:
    """For each field that could be labels or a loss mask, the update's scored tokens per micro-batch.

    Ranks also compare their shapes here, since a collective on unequal shapes hangs or gives garbage.
    """
    counts: dict[str, float] = {}
    shapes = []
    for name, tensor in (item for batch in batches for item in batch.items()):
        if not isinstance(tensor, flow.Tensor):
            continue
        shapes.append((name, tuple(tensor.shape)))
        if tensor.is_floating_point() and tensor.ndim > 2:
            continue
        values = shards.read_local(tensor) if shards.is_first_replica(tensor) else np.zeros(0)
        for kind, count in ("labels", np.count_nonzero(values >= 0)), ("mask", values.sum(dtype=np.float64)):
            counts[f"{kind}_{name}"] = counts.get(f"{kind}_{name}", 0.0) + float(count)
    gathered = parallel.all_gather_array(
        np.array([zlib.crc32(repr(shapes).encode()), *counts.values()], np.float64)
    )
    if (gathered[:, 0] != gathered[0, 0]).any():
        seen = "; ".join(
            f"rank {rank}: {dict(s)}" for rank, s in enumerate(parallel.all_gather_py_object(shapes))
        )
        raise DataError(
            f"The ranks' batches differ in shape ({seen}). Pad all samples to one length, or pad in a "
            "collate_fn given to the loader builder."
        )
    totals = gathered[:, 1:].sum(0)
    return {key: (total or 1.0) / micro_batches for key, total in zip(counts, totals.tolist(), strict=True)}


def micro_batches_of_update(
    batches: Sequence[Mapping[str, Any]], seed: int, first_sample: int
) -> list[MicroBatch]:
    """The micro-batches of one eager update, whose rows are numbered from `first_sample`."""

    def position(number: int) -> Callable[[Any], flow.Tensor]:
        return functools.cache(lambda placement: numbers_on(placement, [number], flow.int64))

    scored, micro_batches = scored_per_micro_batch(batches, len(batches)), []
    for fields in batches:
        micro_batches.append(
            MicroBatch(fields, seed, position(first_sample), scored, len(batches), first_sample)
        )
        first_sample += count_rows(fields)
    return micro_batches
