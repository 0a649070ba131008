"""What the kernels' Python faces share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from libai.runtime import flow, plugin

Op = Callable[..., tuple[flow.Tensor, ...]]

_ATTRIBUTE_FIELDS = {bool: "at_bool", int: "at_int64", float: "at_double"}


def on_cuda(x: flow.Tensor) -> bool:
    return (x.placement if x.is_global else x.device).type == "cuda"


def use_plugin(x: flow.Tensor) -> bool:
    return plugin is not None and x.dtype == flow.float32 and not on_cuda(x)


@functools.lru_cache(maxsize=4096)
def op(name: str, inputs: str, outputs: str, **attributes: float) -> Op:
    """The op `name` as a function of its inputs. `inputs` and `outputs` are names, between spaces."""
    assert plugin is not None
    builder = flow._oneflow_internal.one.OpBuilder(name, flow._oneflow_internal.UniqueStr(name))
    for argument in inputs.split():
        builder.input(argument, 1)
    for argument in outputs.split():
        builder.output(argument, 1)
    for attribute, value in attributes.items():
        builder.attr(attribute, f"{_ATTRIBUTE_FIELDS[type(value)]}: {value}")
    built, dispatch, output_count = builder.build(), plugin.libai_dispatch, len(outputs.split())

    def run(*tensors: flow.Tensor) -> tuple[flow.Tensor, ...]:
        for tensor in tensors:
            if not isinstance(tensor, flow.Tensor):  # the plug-in would read it as one all the same
                raise TypeError(f"{name} takes tensors, not {type(tensor).__name__}")
        return dispatch(built, tensors, output_count)

    return run


def with_gradient(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: flow.Tensor
) -> flow.Tensor:
    """Run `forward(ctx, *inputs)` as an `autograd.Function` would, without making a class.

    Reading an attribute of `ctx` corrupts its reference count, so the two functions keep tensors with
    `save_for_backward` and all else in their closures.
    """
    return flow.autograd.Function.__base__.apply(name, forward, backward, *inputs)


def split_like(x: flow.Tensor, like: flow.Tensor, axes: Iterable[int]) -> flow.Tensor:
    """`x`, split wherever `like` is split on one of `axes`, and otherwise whole.

    Given one split operand and one whole, a stock op may choose to gather the split one.
    """
    if not x.is_global:
        return x
    splits = [flow.sbp.split(axis) for axis in axes]
    return x.to_global(sbp=[sbp if sbp in splits else flow.sbp.broadcast for sbp in like.sbp])


def arange(size: int, like: flow.Tensor) -> flow.Tensor:
    """0 .. size - 1 as int64, whole on every device that holds `like`."""
    if like.is_global:
        sbp = [flow.sbp.broadcast] * len(like.sbp)
        return flow.arange(size, dtype=flow.int64, placement=like.placement, sbp=sbp)
    return flow.arange(size, dtype=flow.int64, device=like.device)
