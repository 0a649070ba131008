"""A sample or a batch: named fields, each a tensor that knows how it is spread over the ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from libai import parallel
from libai.errors import DataError
from libai.parallel.shards import from_local
from libai.runtime import flow

UNSCORED = -100  # the label of a place that adds nothing to the loss


class _NotATensor(DataError, TypeError):
    pass


@dataclass(eq=False)
class DistTensorData:
    """A local tensor, with the layout that it takes once global.

    `sbp_list` is [over data ranks, over tensor ranks], each "broadcast" or "split_<batch dimension>".
    `placement_idx` is the layer whose pipeline stage reads it: 0 for inputs, -1 for labels.
    """

    tensor: flow.Tensor
    sbp_list: list[str] = field(default_factory=lambda: ["split_0", "broadcast"])
    placement_idx: int = 0

    def to_global(self, sbp: Any = None, placement: Any = None, device_type: str = "cuda") -> None:
        """Make `tensor` global, in place and without communication.

        Every rank holds its data rank's rows. With an explicit `sbp` it holds its own shard instead.
        """
        local = self.tensor
        if local.is_global:
            if sbp is not None or placement is not None:
                self.tensor = local.to_global(placement=placement, sbp=sbp)
            return
        if placement is None:
            # "cuda" stands for the run's device, which may be the CPU even where there is a GPU.
            device = None if device_type == "cuda" else device_type
            placement = parallel.get_layer_placement(self.placement_idx, device)
        if sbp is None:
            splits = self._split_dimensions()
            sbp = parallel.sbp(**{axis: flow.sbp.split(dimension) for axis, dimension in splits.items()})
            if "tensor" in splits:
                local = _tensor_rank_part(local, splits["tensor"])
        sbp = list(sbp) if isinstance(sbp, list | tuple) else [sbp]
        shape = list(local.shape)
        for one, ranks in zip(sbp, np.shape(placement.ranks), strict=True):
            for axis in range(len(shape)):
                if one == flow.sbp.split(axis):
                    shape[axis] *= ranks
        self.tensor = from_local(local, tuple(shape), placement, sbp)

    def _split_dimensions(self) -> dict[str, int]:
        """The dimension that `sbp_list` splits along each mesh axis."""
        matches = [re.fullmatch(r"broadcast|split_(\d+)", str(name)) for name in self.sbp_list]
        axes = [int(m[1]) if m[1] else None for m in matches if m]
        if len(matches) != 2 or len(axes) != 2 or any(a is not None and a >= self.tensor.ndim for a in axes):
            raise DataError(
                f"sbp_list={self.sbp_list} does not fit a tensor of shape {tuple(self.tensor.shape)}. Give "
                "two entries, for data and tensor ranks, each 'broadcast' or 'split_<dimension>'."
            )
        return {name: axis for name, axis in zip(("data", "tensor"), axes, strict=True) if axis is not None}

    @staticmethod
    def stack(rows: Sequence[DistTensorData]) -> DistTensorData:
        """Stack samples along a new first dimension."""
        first = rows[0]
        for row in rows:
            if not isinstance(row, DistTensorData):
                raise _NotATensor(f"some rows are DistTensorData and one is {type(row).__name__}.")
            if (list(row.sbp_list), row.placement_idx) != (list(first.sbp_list), first.placement_idx):
                raise DataError(
                    f"rows disagree on sbp_list or placement_idx: {first.sbp_list}, {first.placement_idx} "
                    f"and {row.sbp_list}, {row.placement_idx}. Give every sample the same."
                )
        return DistTensorData(_stack([row.tensor for row in rows]), list(first.sbp_list), first.placement_idx)


def _tensor_rank_part(local: flow.Tensor, axis: int) -> flow.Tensor:
    size = parallel.get_tensor_parallel_size()
    part, rest = divmod(local.shape[axis], size)
    if rest:
        raise DataError(
            f"sbp_list splits dimension {axis} of shape {tuple(local.shape)} over {size} tensor ranks, which "
            f"does not divide. Pad it to a multiple of {size}, or use 'broadcast'."
        )
    return local.narrow(axis, parallel.get_rank() % size * part, part).contiguous()


def _stack(tensors: Sequence[flow.Tensor]) -> flow.Tensor:
    for tensor in tensors:
        if not isinstance(tensor, flow.Tensor):
            raise _NotATensor(
                f"expected a OneFlow tensor, got {type(tensor).__name__}. Use flow.tensor(...)."
            )
    shapes = {tuple(tensor.shape) for tensor in tensors}
    if len(shapes) > 1:
        raise DataError(
            f"rows have unequal shapes: {', '.join(map(str, sorted(shapes)[:6]))}. Pad or cut them to one "
            "shape in the data set, or give the loader a collate_fn that pads."
        )
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1:
        names = ", ".join(sorted(map(str, dtypes)))
        raise DataError(f"rows have unequal types: {names}. Give flow.tensor a dtype.")
    return flow.stack(list(tensors))


class Instance:
    """Named fields. The model's `forward` receives them as keywords."""

    _fields: dict[str, Any]

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self._fields[name] = value

    def __getattr__(self, name: str) -> Any:
        # Copying and pickling ask for attributes before `_fields` exists.
        fields = self.__dict__.get("_fields", {})
        if name not in fields:
            raise AttributeError(f"This Instance has no field '{name}', only {list(fields)}")
        return fields[name]

    def set(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def get(self, name: str) -> Any:
        return self._fields[name]

    def has(self, name: str) -> bool:
        return name in self._fields

    def remove(self, name: str) -> None:
        del self._fields[name]

    def get_fields(self) -> dict[str, Any]:
        return self._fields

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Instance({', '.join(f'{name}={value!r}' for name, value in self._fields.items())})"

    @staticmethod
    def stack(samples: Sequence[Instance]) -> Instance:
        """Make a batch. Tensors gain a first dimension; other values become a list with one item a row."""
        if not samples:
            raise DataError("Cannot make a batch of no samples.")
        names = samples[0].get_fields().keys()
        for sample in samples:
            if sample.get_fields().keys() != names:
                raise DataError(
                    f"Samples of one batch have different fields: {list(names)} and "
                    f"{list(sample.get_fields())}. Give every sample the same fields."
                )
        batch = Instance()
        for name in names:
            rows = [sample.get(name) for sample in samples]
            try:
                if isinstance(rows[0], DistTensorData):
                    batch.set(name, DistTensorData.stack(rows))
                else:
                    batch.set(name, _stack(rows) if isinstance(rows[0], flow.Tensor) else rows)
            except DataError as error:
                raise type(error)(f"Field '{name}': {error}") from None
        return batch


def instance_from_arrays(inputs: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> Instance:
    """A sample whose `inputs` go to the first pipeline stage, and whose `labels` go to the last."""
    return Instance(
        **{name: DistTensorData(flow.from_numpy(array)) for name, array in inputs.items()},
        **{name: DistTensorData(flow.from_numpy(array), placement_idx=-1) for name, array in labels.items()},
    )


def padded(values: Any, length: int, filler: int) -> np.ndarray:
    row = np.full(length, filler, np.int64)
    row[: len(values)] = values
    return row
