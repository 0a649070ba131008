"""Norms, biases and activations, under OneFlow's own name for the op where it has one."""

from libai.kernels.ops import on_cuda, op, use_plugin
from libai.runtime import flow


def layer_norm(
    x: flow.Tensor, weight: flow.Tensor | None, bias: flow.Tensor | None, eps: float, num_axes: int = 1
) -> flow.Tensor:
    """Normalise over the last `num_axes` axes, then scale by `weight` and shift by `bias`."""
    first = x.ndim - num_axes
    for parameter in (weight, bias):
        if parameter is not None and tuple(parameter.shape) != tuple(x.shape)[first:]:
            raise ValueError(f"a norm of shape {tuple(parameter.shape)} does not fit x of {tuple(x.shape)}")
    if first > 0 and (use_plugin(x) or on_cuda(x)):
        axes = dict(begin_norm_axis=first, begin_params_axis=first, epsilon=eps)
        # If only one of the two is frozen, OneFlow's gradient leaves out both.
        if weight is not None and bias is not None and weight.requires_grad == bias.requires_grad:
            return flow._C.layer_norm_affine(x, weight, bias, **axes)
        y = flow._C.layer_norm(x, **axes)
    else:  # OneFlow's own CPU kernel for this op aborts
        dims = list(range(first, x.ndim))
        centred = x - x.mean(dims, keepdim=True)
        y = centred * flow.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    if weight is not None:
        y = y * weight
    return y if bias is None else y + bias


def rms_norm(x: flow.Tensor, weight: flow.Tensor, eps: float) -> flow.Tensor:
    """Divide by the root mean square of the last axis, then scale by `weight`."""
    if tuple(weight.shape) != tuple(x.shape)[-1:]:
        raise ValueError(f"a norm of shape {tuple(weight.shape)} does not fit x of {tuple(x.shape)}")
    if not (use_plugin(x) and use_plugin(weight)):
        return x * flow.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight
    y, inverse = op("libai_rms_norm", "x weight", "y inverse", epsilon=float(eps))(x, weight)
    backward = op("libai_rms_norm_grad", "dy x weight inverse", "dx dweight")
    return backward.as_gradient(y, (x, weight), kept=(x, weight, inverse))


def bias_add(x: flow.Tensor, bias: flow.Tensor | None) -> flow.Tensor:
    """Add `bias`, if there is one, along the last axis."""
    return x if bias is None else flow._C.bias_add(x, bias, axis=x.ndim - 1)


def bias_gelu(x: flow.Tensor, bias: flow.Tensor | None, approximate: str = "none") -> flow.Tensor:
    """The GELU of `x + bias`: exact (erf), or with `approximate="tanh"` as GPT-2 has it."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    if approximate == "tanh":
        return flow._C.gelu_with_approximate(bias_add(x, bias), "tanh")
    if bias is None:
        return flow.gelu(x)
    if use_plugin(x) or on_cuda(x):
        return flow._C.fused_bias_add_gelu(x, bias, axis=x.ndim - 1)
    return flow.gelu(bias_add(x, bias))


def swiglu(gate: flow.Tensor, up: flow.Tensor) -> flow.Tensor:
    """SiLU(gate) * up."""
    if gate.shape != up.shape:
        raise ValueError(f"gate has shape {tuple(gate.shape)}, but up has {tuple(up.shape)}")
    if not (use_plugin(gate) and use_plugin(up)):
        return flow.silu(gate) * up
    (y,) = op("libai_swiglu", "gate up", "y")(gate, up)
    return op("libai_swiglu_grad", "dy gate up", "dgate dup").as_gradient(y, (gate, up), kept=(gate, up))


def softmax(x: flow.Tensor) -> flow.Tensor:
    """Softmax over the last axis."""
    return flow.softmax(x, dim=x.ndim - 1)


def sum_of_squares(x: flow.Tensor) -> flow.Tensor:
    """The sum of the squares of a local tensor, accumulated in float64. Shape [1]; no gradient."""
    if use_plugin(x):
        return op("square_sum", "x", "y")(x.detach())[0]
    wide = x.detach().to(flow.float64)
    return (wide * wide).sum().reshape(1).to(x.dtype)
