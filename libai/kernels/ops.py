"""What the kernels' Python faces share."""

import functools
from collections.abc import Iterable

from libai.runtime import flow, plugin

Tensors = tuple[flow.Tensor, ...]

_ATTRIBUTE_FIELDS = {bool: "at_bool", int: "at_int64", float: "at_double"}


def on_cuda(x: flow.Tensor) -> bool:
    return (x.placement if x.is_global else x.device).type == "cuda"


def use_plugin(x: flow.Tensor) -> bool:
    return plugin is not None and x.dtype == flow.float32 and not on_cuda(x)


class Op:
    """An op of the plug-in, with its attributes fixed. `inputs` and `outputs` are names, between spaces."""

    def __init__(self, name: str, inputs: str, outputs: str, **attributes: float) -> None:
        assert plugin is not None
        builder = flow._oneflow_internal.one.OpBuilder(name, flow._oneflow_internal.UniqueStr(name))
        for argument in inputs.split():
            builder.input(argument, 1)
        for argument in outputs.split():
            builder.output(argument, 1)
        for attribute, value in attributes.items():
            builder.attr(attribute, f"{_ATTRIBUTE_FIELDS[type(value)]}: {value}")
        self._plugin, self._built, self._output_count = plugin, builder.build(), len(outputs.split())

    def __call__(self, *inputs: flow.Tensor) -> Tensors:
        return self._plugin.libai_run(self._built, _checked(inputs), self._output_count)

    def as_gradient(
        self, output: flow.Tensor, inputs: Tensors, kept: Tensors, passed: int = 0
    ) -> flow.Tensor:
        """Returns `output`, whose backward pass is now `gradients of inputs = self(its gradient, *kept)`.

        The first `passed` inputs are left out of that: they get the output's gradient as it is.
        """
        tensors = _checked((output,)), _checked(inputs), _checked(kept)
        return self._plugin.libai_set_gradient(self._built, *tensors, passed)[0]


op = functools.lru_cache(maxsize=4096)(Op)


def _checked(tensors: Tensors) -> Tensors:
    for tensor in tensors:
        if not isinstance(tensor, flow.Tensor):  # the plug-in would read it as one all the same
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    return tensors


def as_int64(x: flow.Tensor) -> flow.Tensor:
    return x if x.dtype == flow.int64 else x.to(flow.int64)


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
