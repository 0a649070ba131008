"""Stochastic depth: drop a residual branch for whole samples."""

from libai.kernels.ops import arange
from libai.layers.dropout import dropout
from libai.runtime import flow, nn
from libai.utils.checks import check_probability


def drop_path(
    x: flow.Tensor, drop_prob: float = 0.5, training: bool = False, scale_by_keep: bool = True
) -> flow.Tensor:
    """`DropPath` as a function. It returns `x` [batch, ...] unchanged unless `training`."""
    if not training or drop_prob == 0:
        return x
    ones = (
        (arange(x.shape[0], x) >= 0).to(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
    )  # flow.ones warns in a graph
    kept = dropout(ones, drop_prob, training)
    return x * (kept if scale_by_keep else kept * (1 - drop_prob))


class DropPath(nn.Module):
    """In training, zeroes whole samples of `x` [batch, ...]. The same samples are dropped on any layout.

    Args:
        drop_prob: each sample's chance of being dropped.
        scale_by_keep: divides the other samples by 1 - drop_prob, which keeps the mean.
    """

    def __init__(self, drop_prob: float = 0.0, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.drop_prob = check_probability("drop_prob", drop_prob)
        self.scale_by_keep = scale_by_keep

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return drop_path(x, self.drop_prob, self.training, self.scale_by_keep)
