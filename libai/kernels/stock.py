"""Kernels for the table that call OneFlow's own ops. The plug-in supplies the fused ones on a CPU."""

from libai.runtime import flow, private

layer_norm = private.layer_norm
in_half_precision = private.amp_white_identity


def bias_gelu(x: flow.Tensor, bias: flow.Tensor) -> flow.Tensor:
    return private.fused_bias_add_gelu(x, bias, axis=x.ndim - 1)


def in_float32(x: flow.Tensor) -> flow.Tensor:
    return x.to(flow.float32)
