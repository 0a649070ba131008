"""Ops whose result on a split or partial-sum tensor is wrong in OneFlow 0.9.0, or that fail on any global tensor.

`tests/runtime/test_split_ops.py` compares the commonly used ops with their results on local tensors. Each patch here
is for a difference that it found. In-place ops are in `in_place.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import oneflow as flow
from oneflow import Tensor
from oneflow.nn import functional

Op = Callable[..., Any]
WHOLE, PARTIAL = flow.sbp.broadcast, flow.sbp.partial_sum
_ARRAYS = Tensor, list, np.ndarray


def is_global(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_global


def is_partial(x: Any) -> bool:
    return is_global(x) and PARTIAL in x.sbp


def _is_split(x: Any) -> bool:
    """Whether ranks hold different parts of `x`. An op may turn a partial sum into a split tensor, so that counts."""
    return is_global(x) and any(sbp != WHOLE for sbp in x.sbp)


def whole(x: Any) -> Any:
    """A global tensor as every rank's full copy. Anything else is returned as it is."""
    return x.to_global(sbp=[WHOLE] * len(x.sbp)) if is_global(x) else x


def summed(x: Any) -> Any:
    """A partial sum, added up. Its splits stay, and anything else is returned as it is."""
    return x.to_global(sbp=[WHOLE if sbp == PARTIAL else sbp for sbp in x.sbp]) if is_partial(x) else x


def _patch(name: str, wrap: Callable[[Op], Op], *owners: Any) -> None:
    """OneFlow's modules and Python methods call `flow._C`, while its public names are often bound to it directly."""
    for owner in owners:
        setattr(owner, name, functools.wraps(getattr(owner, name))(wrap(getattr(owner, name))))


def install() -> None:
    for name in "norm", "vector_norm":
        _patch(name, _norm, flow._C)
    for name in "normalize", "cosine_similarity", "pairwise_distance":
        _patch(
            name, _preparing(lambda x: whole(x) if is_global(x) and x.ndim == 1 else x), flow._C, functional
        )
    # These rearrange channels, and assume that every rank has equally many.
    for name in "unfold", "fold":
        _patch(name, _preparing(_with_whole_channels), flow._C, functional)
    # This adds its margin in place, which a partial sum refuses.
    _patch("margin_ranking_loss", _preparing(summed), flow._C)
    _patch("where", _where, flow._C)
    for name in "to", "long", "int", "byte", "bool", "cast", "type":
        _patch(name, _cast, Tensor)
    _patch("cast", _cast, flow)
    _patch("__getitem__", _indexing, Tensor)
    _patch("stack", _stack, flow)
    _patch("dim_gather", _gather, flow._C)
    flow.gather = flow._C.dim_gather
    for name in "scatter", "scatter_add":
        _patch(name, _scatter, flow._C)
    for name in "new_ones", "new_zeros", "new_full", "new_empty", "new_tensor":
        _patch(name, functools.partial(_new, name), Tensor)
    _patch("repeat_interleave", _repeat_interleave, flow._C, flow)
    _patch("median", _median, flow, Tensor)
    flow.select = Tensor.select = select


def _preparing(prepare: Callable[[Any], Any]) -> Callable[[Op], Op]:
    def wrap(op: Op) -> Op:
        return lambda *args, **kwargs: op(*map(prepare, args), **{k: prepare(v) for k, v in kwargs.items()})

    return wrap


def _with_whole_channels(x: Any) -> Any:
    if not is_global(x):
        return x
    return x.to_global(sbp=[WHOLE if sbp == flow.sbp.split(1) else sbp for sbp in x.sbp])


def _norm(op: Op) -> Op:
    """Without autograd, the 2-norm of a whole tensor is one op, whose results on the shards OneFlow adds up."""

    def norm(input: Tensor, ord: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("for_norm") and input.ndim > 2 and not any(args):
            input = input.flatten()  # OneFlow refuses `x.norm(2)` for more than two axes
        result = op(input, ord, *args, **kwargs)
        if ord in (None, 2, "fro") and result.numel() == 1 and not result.requires_grad and _is_split(input):
            return input.to(result.dtype).square().sum().sqrt().reshape(result.shape)
        return result

    return norm


def _where(op: Op) -> Op:
    """Beside a partial sum, OneFlow takes a number for one rank's term, and so counts it once for each rank."""

    def where(condition: Tensor, *values: Any) -> Tensor:
        if any(isinstance(value, int | float) and value for value in values):
            values = tuple(map(summed, values))
        return op(condition, *values)

    return where


def _cast(op: Op) -> Op:
    """OneFlow converts a partial sum term by term, which for integers rounds each term."""

    def cast(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if args and is_global(result) and not result.is_floating_point() and result.dtype != args[0].dtype:  # noqa: SIM102
            if is_partial(args[0]):
                return op(summed(args[0]), *args[1:], **kwargs)
        return result

    return cast


def _indexing(op: Op) -> Op:
    """Indexing by tensors, as in `scores[rows, labels]`, marks each rank's part of the gradient as all of it if the
    backward pass splits the index. So the index stays whole, and the gradient arrives as the result lies."""

    def take(input: Tensor, index: Any) -> Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        if not (any(isinstance(part, _ARRAYS) for part in parts) and input.requires_grad and input.is_global):
            return op(input, index)
        if input.placement.ranks.size == 1 or not flow.is_grad_enabled():
            return op(input, index)
        kept = [flow.sbp.split(axis) for axis in _axes_left_whole(input, parts)]
        input = input.to_global(sbp=[sbp if sbp in kept else WHOLE for sbp in input.sbp])
        result = op(input, tuple(map(whole, parts)) if isinstance(index, tuple) else whole(index))
        return result.to_global(sbp=result.sbp, grad_sbp=result.sbp)

    return take


def _axes_left_whole(x: Tensor, parts: tuple) -> list[int]:
    """The axes of `x` of which an index takes all, by a `:`, or by a `...` that it has or implies."""
    counts = [0 if part is None or part is ... else part.ndim if _is_mask(part) else 1 for part in parts]
    left: list[bool] = []
    for part, count in zip(parts, counts, strict=True):
        if part is ...:
            left += [True] * (x.ndim - sum(counts))
        left += [isinstance(part, slice) and part == slice(None)] * count
    return [axis for axis in range(x.ndim) if axis >= len(left) or left[axis]]


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == flow.bool


def _stack(op: Op) -> Op:
    """Its backward pass can abort on shards of unequal size."""

    def stack(inputs: Any, dim: int = 0) -> Tensor:
        if isinstance(inputs, list | tuple) and any(_is_split(x) and x.requires_grad for x in inputs):
            return flow.cat([x.unsqueeze(dim) for x in inputs], dim)
        return op(inputs, dim)

    return stack


def _sizes_differ(x: Tensor, index: Tensor, dim: int) -> bool:
    """Whether `index` covers only a part of `x` on another axis than `dim`. Their shards then do not line up."""
    pairs = enumerate(zip(x.shape, index.shape, strict=False))
    return any(size != covered for axis, (size, covered) in pairs if axis != dim % x.ndim)


def _gather(op: Op) -> Op:
    def gather(input: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
        if input.is_global and _sizes_differ(input, index, dim):
            input, index = whole(input), whole(index)
        return op(input, dim, index, sparse_grad)

    return gather


def _scatter(op: Op) -> Op:
    def scatter(input: Tensor, dim: int, index: Tensor, src: Any, **kwargs: Any) -> Tensor:
        if "reduce" in kwargs and not kwargs["reduce"]:
            del kwargs["reduce"]  # `Tensor.scatter` passes "", which the op refuses
        if input.is_global and (
            _sizes_differ(input, index, dim) or (is_global(src) and src.shape != index.shape)
        ):
            input, index, src = whole(input), whole(index), whole(src)
        return op(input, dim, index, src, **kwargs)

    return scatter


def _new(name: str, op: Op) -> Op:
    """Some forget the placement, and all copy the SBP, even a partial sum or the split of an axis that is gone."""

    create = getattr(flow, name.removeprefix("new_"))

    def new(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_local:
            return op(self, *args, **kwargs)
        if name != "new_tensor":
            sizes = args and all(isinstance(size, int) for size in args)
            args = (args,) if sizes else (tuple(kwargs.pop("size")), *args) if "size" in kwargs else args
        shared = zip(args[0] if args and name != "new_tensor" else (), self.shape, strict=False)
        kept = [flow.sbp.split(axis) for axis, (size, old_size) in enumerate(shared) if size == old_size]
        like = dict(
            dtype=self.dtype, placement=self.placement, sbp=[s if s in kept else WHOLE for s in self.sbp]
        )
        return create(
            *args, **{**like, **{k: v for k, v in kwargs.items() if v is not None and k != "device"}}
        )

    return new


def _repeat_interleave(op: Op) -> Op:
    """OneFlow has it for local tensors only. Attention with grouped keys uses it with one count for all."""

    def repeat_interleave(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = {**dict(zip(("repeats", "dim"), args, strict=False)), **kwargs}
        if not input.is_global or not isinstance(repeats := given.get("repeats"), int):
            return op(input, *args, **kwargs)
        x, dim = (input.flatten(), 0) if given.get("dim") is None else (input, given["dim"] % input.ndim)
        copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
        return copies.flatten(dim, dim + 1)

    return repeat_interleave


def _median(op: Op) -> Op:
    """Along an axis, OneFlow has it for local tensors only."""

    def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return op(input)
        if input.is_local:
            return op(input, dim, keepdim)
        values, indices = (x.narrow(dim, (input.shape[dim] - 1) // 2, 1) for x in flow.sort(input, dim))
        return tuple(x if keepdim else x.squeeze(dim) for x in (values, indices.long()))

    return median


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """OneFlow has it for local tensors only."""
    return input[(slice(None),) * range(input.ndim)[dim] + (index,)]
