"""A way to step in before every common op that takes several tensors, and PyTorch's `device` for global tensors.

OneFlow refuses an op whose operands lie in different places. `libai.parallel.mixed_operands` moves them first.
"""

import functools
from collections.abc import Callable
from typing import Any

import oneflow as flow

_OPERATORS = """
    add sub mul truediv floordiv mod pow matmul iadd isub imul itruediv
    lt le gt ge eq ne and or xor getitem setitem
"""
# Each of these is wrapped wherever it exists: as a method, in `flow`, in `nn.functional` and in `flow._C`.
_OPS = """
    add sub mul div pow fmod atan2 addcdiv addcmul addmm baddbmm lerp matmul mm mv bmm dot outer einsum tensordot
    max min maximum minimum where masked_fill masked_select cat concat stack hstack vstack
    gather scatter scatter_add index_select index_add lt le gt ge eq ne greater less equal allclose isclose
    logical_and logical_or logical_xor to searchsorted
    linear embedding layer_norm group_norm conv1d conv2d cosine_similarity pairwise_distance cross_entropy nll_loss
    mse_loss l1_loss smooth_l1_loss kl_div kl_div_loss binary_cross_entropy binary_cross_entropy_loss
    binary_cross_entropy_with_logits binary_cross_entropy_with_logits_loss margin_ranking_loss triplet_margin_loss
    add_ sub_ mul_ div_ addcdiv_ addcmul_ lerp_ masked_fill_ fill_ copy_ index_add_ scatter_ scatter_add_
"""
_WRITING_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"}

Op = Callable[..., Any]
# Called with an op, whether it writes to its first operand, its tensors, its arguments and its keywords.
Mover = Callable[[Op, bool, list, tuple, dict], Any]
_mover: Mover | None = None


def move_operands_with(mover: Mover) -> None:
    """`mover` is called in place of an op whose operands lie in different places."""
    global _mover
    _mover = mover


def install() -> None:
    _give_global_tensors_a_device()
    names = [*(f"__{name}__" for name in _OPERATORS.split()), *_OPS.split()]
    wrapped: dict[Op, Op] = {}  # so that a function with several names stays one function
    for owner in flow.Tensor, flow, flow.nn.functional, flow._C:
        for name in (name for name in names if name in vars(owner)):
            op = getattr(owner, name)
            if op not in wrapped:
                wrapped[op] = _checking(op, name in _WRITING_OPERATORS or name == f"{name.strip('_')}_")
                wrapped[op].__module__, wrapped[op].__qualname__ = _import_path(owner, name)
            setattr(owner, name, wrapped[op])


def _import_path(owner: Any, name: str) -> tuple[str, str]:
    """A config can name these functions, and its YAML then has this path."""
    return ("oneflow", f"Tensor.{name}") if owner is flow.Tensor else (owner.__name__, name)


def _checking(op: Op, writes: bool) -> Op:
    tensor_type, several_ranks = flow.Tensor, flow.env.get_world_size() > 1

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, tensor_type):
                tensors.append(value)
            elif type(value) in (list, tuple):
                tensors += [item for item in value if isinstance(item, tensor_type)]
        for x in tensors[1:]:
            if x.is_global != tensors[0].is_global or (several_ranks and _place(x) != _place(tensors[0])):
                return _mover(op, writes, tensors, args, kwargs) if _mover else op(*args, **kwargs)
        return op(*args, **kwargs)

    return call


def _place(x: flow.Tensor) -> Any:
    """Even local CPU tensors can differ: OneFlow numbers that device 0 or by rank, depending on what made them."""
    return x.placement if x.is_global else x.device


def _give_global_tensors_a_device() -> None:
    """For `flow.arange(n, device=x.device)`, `mask.to(x.device)` and `y.to(x)`, which fail if `x` is global."""
    local_device, convert = flow.Tensor.device, flow.Tensor.to

    def to(x: flow.Tensor, *args: Any, **kwargs: Any) -> flow.Tensor:
        if args and isinstance(args[0], flow.Tensor) and args[0].is_global:
            return convert(x, args[0].dtype)  # the mover has already brought `x` beside it
        if x.is_global:
            args = tuple(value.type if isinstance(value, flow.device) else value for value in args)
            kwargs = {
                key: value.type if isinstance(value, flow.device) else value for key, value in kwargs.items()
            }
        return convert(x, *args, **kwargs)

    flow.Tensor.to = to
    flow.Tensor.device = property(
        lambda x: flow.device(x.placement.type) if x.is_global else local_device.__get__(x)
    )
