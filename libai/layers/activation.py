"""Activation functions by name."""

from libai import kernels
from libai.errors import ConfigError
from libai.runtime import flow, nn


class GELU(nn.Module):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return kernels.bias_gelu(x, None)


class GELUTanh(nn.Module):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return kernels.bias_gelu(x, None, "tanh")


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
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "quick_gelu": QuickGELU,
}


def build_activation(activation: str | None) -> nn.Module:
    """The activation of that name, as a module that works element by element. None gives the identity.

    The names are relu, gelu (exact), gelu_tanh, leaky_relu, squared_relu, silu, tanh and quick_gelu.
    """
    if not activation:
        return nn.Identity()
    if activation not in _ACTIVATIONS:
        raise ConfigError(f"Unknown activation {activation!r}. The known ones: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[activation]()
