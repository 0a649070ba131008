"""Patches that make OneFlow's layer norm work when it has no weight or no bias, as PyTorch's does."""

import functools
from collections.abc import Sequence
from typing import Any

import oneflow as flow
from oneflow import nn
from oneflow.nn.modules import normalization

from libai.runtime import private


def install() -> None:
    _apply_a_lone_weight_or_bias()
    _accept_bias_argument()
    _repair_fused_ops()


def _apply_a_lone_weight_or_bias() -> None:
    """Unless `F.layer_norm` is given both a weight and a bias, OneFlow silently ignores the one that it has."""
    original = normalization.layer_norm

    @functools.wraps(original)
    def layer_norm(
        input: flow.Tensor,
        normalized_shape: Sequence[int],
        weight: flow.Tensor | None = None,
        bias: flow.Tensor | None = None,
        eps: float = 1e-5,
    ) -> flow.Tensor:
        if (weight is None) == (bias is None):
            return original(input, normalized_shape, weight, bias, eps)
        y = original(input, normalized_shape, eps=eps)
        return y * weight if bias is None else y + bias

    normalization.layer_norm = nn.functional.layer_norm = layer_norm


def _accept_bias_argument() -> None:
    """`nn.LayerNorm(n, bias=False)`, which OneFlow's constructor does not take."""
    construct = nn.LayerNorm.__init__

    def construct_with_bias_argument(
        self: Any,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        construct(self, normalized_shape, eps, elementwise_affine)
        if not bias:
            self.bias = None

    def reset_parameters(self: Any) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    nn.LayerNorm.__init__, nn.LayerNorm.reset_parameters = construct_with_bias_argument, reset_parameters


def _repair_fused_ops() -> None:
    """`nn.LayerNorm` on CUDA and many projects call these directly. `private.layer_norm` names their faults."""

    def layer_norm_affine(
        x: flow.Tensor, gamma: Any, beta: Any, begin_norm_axis: int, begin_params_axis: int, epsilon: float
    ) -> flow.Tensor:
        if begin_norm_axis != begin_params_axis:
            raise RuntimeError(
                f"begin_norm_axis={begin_norm_axis} must equal begin_params_axis={begin_params_axis}."
            )
        return private.layer_norm(x, gamma, beta, epsilon, begin_norm_axis)

    def layer_norm(
        x: flow.Tensor, begin_norm_axis: int, begin_params_axis: int, epsilon: float
    ) -> flow.Tensor:
        return layer_norm_affine(x, None, None, begin_norm_axis, begin_params_axis, epsilon)

    flow._C.layer_norm, flow._C.layer_norm_affine = layer_norm, layer_norm_affine
