"""Dropout whose mask is a function of seed, sample and position, so it is the same on any layout."""

from typing import Any

from libai import kernels
from libai.kernels import DropoutKey
from libai.layers.step import active_step
from libai.runtime import cuda_ops, flow, nn
from libai.utils.checks import check_probability


def dropout_key(x: flow.Tensor) -> DropoutKey:
    """Names the next mask by seed, sample and call."""
    step = active_step()
    if step is not None and step.training is not None and x.is_global:
        rows = step.rows
        return DropoutKey(
            step.training.first_row(x.placement), 1 if x.shape[0] % rows else rows, step.next_stream()
        )
    # Outside a training step there is no sample number, so draw one. It is an op: a graph draws anew each run.
    where = (
        dict(device=x.device)
        if x.is_local
        else dict(placement=x.placement, sbp=[flow.sbp.broadcast] * len(x.sbp))
    )
    return DropoutKey(flow.randint(0, 2**24, (1,), **where), 1, 0)


def dropout(x: flow.Tensor, p: float, training: bool) -> flow.Tensor:
    return kernels.dropout(x, p, dropout_key(x)) if training and p else x


def _dropout_of_fused_ops(x: flow.Tensor, p: float, generator: Any) -> flow.Tensor:
    """In a step, a generator's masks would depend on the layout, so the sample's place in the run decides there."""
    if generator is not None and active_step() is None:
        return cuda_ops.oneflows_dropout(x, p, generator)
    return dropout(x, p, training=True)


cuda_ops.draw_masks_with(_dropout_of_fused_ops)


class Dropout(nn.Module):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = check_probability("p", p)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return dropout(x, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"
