"""Ops on tensors that lie in different places: local beside global, or on different pipeline stages.

Code written for one device mixes them freely: an optimizer makes `flow.eye(n)`, or adds up the norms of all
parameters. OneFlow refuses such an op. Every rank must run the same code, and hold equal local tensors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from libai.parallel import shards
from libai.parallel.gathering import ttol
from libai.runtime import flow
from libai.runtime.operands import wrapping_ops_of_several_tensors


def operands_brought_together() -> AbstractContextManager:
    """Inside, an op first moves its operands to one place: that of the tensor it writes to, or of the largest."""
    return wrapping_ops_of_several_tensors(_bringing_together)


def _bringing_together(op: Callable[..., Any], writes: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        operands = [x for value in (*args, *kwargs.values()) for x in _tensors(value)]
        if len(operands) > 1 and any(_place(x) != _place(operands[0]) for x in operands[1:]):
            target = operands[0] if writes else max(operands, key=_cost_of_moving)
            args = tuple(_beside(target, value) for value in args)
            kwargs = {name: _beside(target, value) for name, value in kwargs.items()}
        return op(*args, **kwargs)

    return call


def _tensors(value: Any) -> list[flow.Tensor]:
    return [x for x in (value if type(value) in (list, tuple) else [value]) if isinstance(x, flow.Tensor)]


def _place(x: flow.Tensor) -> tuple[bool, Any]:
    """Even local CPU tensors can differ: OneFlow numbers that device 0 or by rank, depending on what made them."""
    return (True, x.placement) if x.is_global else (False, x.device)


def _cost_of_moving(x: flow.Tensor) -> tuple[bool, int, int]:
    """Between global tensors of one size, the one on a single stage stays, and the one that every rank holds moves."""
    return x.is_global, x.numel(), -x.placement.ranks.size if x.is_global else 0


def _beside(target: flow.Tensor, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_beside(target, item) for item in value)
    if not isinstance(value, flow.Tensor):
        return value
    if target.is_local:
        return ttol(value, device=target.device.type).to(target.device)
    whole = [flow.sbp.broadcast] * len(target.sbp)
    if value.is_local:
        if value.requires_grad:
            return value.to_global(placement=target.placement, sbp=whole)
        return shards.from_local(value, value.shape, target.placement, whole)
    if value.placement == target.placement:
        return value
    # Two steps, since OneFlow cannot change a 2-D signature and the ranks at once.
    value = value.to_global(sbp=[flow.sbp.broadcast] * len(value.sbp))
    return value.to_global(placement=target.placement, sbp=whole)
