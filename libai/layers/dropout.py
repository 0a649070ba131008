"""Dropout whose mask is a function of seed, sample and position, so it is the same on any layout."""

from libai import kernels
from libai.layers.micro_batch import dropout_key
from libai.runtime import flow, nn
from libai.utils.checks import check_probability


def dropout(x: flow.Tensor, p: float, training: bool) -> flow.Tensor:
    return kernels.dropout(x, p, dropout_key(x)) if training and p else x


class Dropout(nn.Module):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = check_probability("p", p)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return dropout(x, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"
