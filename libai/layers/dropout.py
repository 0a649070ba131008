"""Dropout whose mask is a function of seed, sample and position, so it is the same on any layout."""

from typing import Any

from libai import kernels
from libai.errors import ModelError, Untraceable
from libai.kernels import DropoutKey
from libai.layers.step import active_step, step_context
from libai.parallel.sharding import to_stage
from libai.runtime import cuda_ops, flow, nn
from libai.utils.checks import check_probability
from libai.utils.user_code import users_line


def dropout_key(x: flow.Tensor, batch_first: bool = False) -> DropoutKey:
    """Names the next mask by seed, sample and call. `batch_first` promises that axis 0 of `x` holds the samples."""
    step = active_step()
    if step is not None and step.training is not None and x.is_global:
        first_row, rows, place = step.training.first_row(x.placement), step.rows, step.training.place
        if step.training.micro_batches > 1 and not batch_first:
            axis = None if isinstance(x, nn.Parameter) else step.batch_axis(x.shape)
            if axis == 1:
                raise ModelError(
                    f"Dropout at {users_line() or 'a layer'} is given a tensor of shape {tuple(x.shape)} whose "
                    f"{rows} samples seem to be on axis 1, so its masks would depend on the accumulation steps. Write "
                    "`libai.layers.Dropout(p, batch_dim=1)`, or `batch_dim=0` if the samples are on axis 0."
                )
            if axis is None:  # it has no samples, as a weight has none, so one mask serves the whole update
                if place is None:
                    raise Untraceable("it applies dropout to a tensor that has no row for each sample")
                first_row, rows = (
                    first_row - (place.first_row - place.first_row_of_update),
                    place.rows_in_update,
                )
        return DropoutKey(first_row, 1 if not x.ndim or x.shape[0] % rows else rows, step.next_stream())
    # Outside a training step there is no sample number, so draw one. It is an op: a graph draws anew each run.
    where = (
        dict(device=x.device)
        if x.is_local
        else dict(placement=x.placement, sbp=[flow.sbp.broadcast] * len(x.sbp))
    )
    return DropoutKey(flow.randint(0, 2**24, (1,), **where), 1, 0)


def dropout(x: flow.Tensor, p: float, training: bool, batch_dim: int | None = None) -> flow.Tensor:
    if not (training and p):
        return x
    if x.is_local and step_context().training is not None:
        x = to_stage(x, 0)
    if batch_dim:
        return dropout(x.transpose(0, batch_dim), p, training, 0).transpose(0, batch_dim)
    return kernels.dropout(x, p, dropout_key(x, batch_first=batch_dim == 0))


def _dropout_of_fused_ops(x: flow.Tensor, p: float, generator: Any) -> flow.Tensor:
    """In a step, a generator's masks would depend on the layout, so the sample's place in the run decides there."""
    if generator is not None and active_step() is None:
        return cuda_ops.oneflows_dropout(x, p, generator)
    return dropout(x, p, training=True)


cuda_ops.draw_masks_with(_dropout_of_fused_ops)


class Dropout(nn.Module):
    """In training, zeroes each element with probability `p` and scales the others by 1 / (1 - p). Any shape.

    `batch_dim` is the axis that holds the samples. By default that is axis 0, and with gradient accumulation a
    tensor that seems to have them on axis 1 is refused.
    """

    batch_dim: int | None = None  # also for an `nn.Dropout` that has been turned into this class

    def __init__(self, p: float = 0.5, *, batch_dim: int | None = None) -> None:
        super().__init__()
        self.p, self.batch_dim = check_probability("p", p), batch_dim

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return dropout(x, self.p, self.training, self.batch_dim)

    def extra_repr(self) -> str:
        return f"p={self.p}"
