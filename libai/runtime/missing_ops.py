"""Small tensor functions and arguments of PyTorch that OneFlow 0.9.0 lacks, and that optimizers and hooks often use."""

import functools
from collections.abc import Callable
from typing import Any

import oneflow as flow
from oneflow import Tensor

_IN_PLACE = "abs exp lerp log neg pow reciprocal rsqrt sigmoid sign sqrt square tanh addmm tril"


def overwrite(target: Tensor, value: Tensor) -> Tensor:
    """Write `value` into `target`, so that autograd and a graph follow the write."""
    if target.is_lazy or (flow.is_grad_enabled() and (target.requires_grad or value.requires_grad)):
        target[...] = value
    else:
        target.copy_(value)
    return target


def lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return input + weight * (end - input)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return input.reshape(-1, 1) * vec2.reshape(1, -1)


def trace(input: Tensor) -> Tensor:
    return input.diagonal().sum()


def install() -> None:
    for function in lerp, outer, trace:
        setattr(flow, function.__name__, function)
        setattr(Tensor, function.__name__, function)
    for name in _IN_PLACE.split():
        setattr(Tensor, f"{name}_", _in_place(name))
    Tensor.mT = property(lambda x: x.transpose(-2, -1))
    Tensor.is_sparse = False
    flow.is_complex = Tensor.is_complex = lambda x: False  # OneFlow 0.9.0 has no complex types
    flow.preserve_format = flow.contiguous_format = None
    for name in "zeros_like", "ones_like", "empty_like", "full_like":
        setattr(flow, name, _ignoring_memory_format(getattr(flow, name)))
    for name in "max", "min", "maximum", "minimum":
        setattr(flow, name, _with_out(getattr(flow, name)))
    Tensor.sub, Tensor.sub_ = _with_alpha(Tensor.sub), _with_alpha(Tensor.sub_)
    Tensor.copy_ = _copying_like_pytorch(Tensor.copy_)


def _in_place(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        source = self.clone() if self.requires_grad else self  # the backward pass may need the old values
        return overwrite(self, getattr(source, name)(*args, **kwargs))

    return method


def _ignoring_memory_format(create: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(create)
    def call(*args: Any, memory_format: None = None, **kwargs: Any) -> Tensor:
        return create(*args, **kwargs)

    return call


def _with_out(op: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(op)
    def call(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        return op(*args, **kwargs) if out is None else overwrite(out, op(*args, **kwargs))

    return call


def _with_alpha(subtract: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(self: Tensor, other: Any, *, alpha: Any = None) -> Tensor:
        return subtract(self, other if alpha is None else other * alpha)

    return call


def _copying_like_pytorch(copy: Callable[..., None]) -> Callable[..., Tensor]:
    """OneFlow's `copy_` returns None, and between global tensors it neither broadcasts nor converts the type."""

    def copy_(self: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
        if self.is_global and isinstance(other, Tensor) and other.is_global:
            if other.dtype != self.dtype:
                other = other.to(self.dtype)
            if other.shape != self.shape:
                other = other.expand(*self.shape)
        copy(self, other)
        return self

    return copy_
