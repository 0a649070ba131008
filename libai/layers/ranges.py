"""Ids and labels that are out of range, found without making the device wait in the middle of a pass."""

from libai.errors import DataError
from libai.layers.step import active_step
from libai.parallel import shards
from libai.runtime import flow


def within_range(ids: flow.Tensor, size: int, what: str, *, allow_negative: bool = False) -> flow.Tensor:
    """`ids`, made safe to index with. One that was not ends the run, where OneFlow would abort or read zeros."""
    step = active_step()
    if step is None and ids.is_lazy:
        return ids
    safe = flow.clamp(ids, min=None if allow_negative else 0, max=size - 1)
    count = (safe != ids).to(flow.float32).sum()
    message = f"{what} is outside the vocabulary of {size} entries (0 to {size - 1})"
    if step is not None:
        step.faults.append((message, count))
    elif shards.local_slices(count) is not None and shards.read_local(count).any():
        raise DataError(f"{message}.")
    return safe
