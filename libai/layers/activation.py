"""Activation functions by name."""

import math

from libai import kernels
from libai.errors import ConfigError
from libai.runtime import flow, nn


class GELU(nn.Module):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return kernels.bias_gelu(x, None)


class GELUTanh(nn.Module):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return 0.5 * x * (1 + flow.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


class QuickGELU(nn.Module):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return x * flow.sigmoid(1.702 * x)


class SquaredReLU(nn.Module):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return flow.square(flow.relu(x))


_ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": GELU,
    "gelu_tanh": GELUTanh,
    "leaky_relu": nn.LeakyReLU,
    "squared_relu": SquaredReLU,
    "tanh": nn.Tanh,
    "quick_gelu": QuickGELU,
}


def build_activation(activation: str | None) -> nn.Module:
    if not activation:
        return nn.Identity()
    if activation not in _ACTIVATIONS:
        raise ConfigError(f"Unknown activation {activation!r}. The known ones: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[activation]()
