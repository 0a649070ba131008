"""Ops by which a model picks rows and puts them back, as routing to experts does.

The shape of `nonzero`'s result depends on the values. In a pipeline, the ranks of the other stages run the same
Python but do not hold those values, and OneFlow aborts. Here every rank reads the mask, and so knows the shape.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import oneflow as flow
from oneflow import Tensor

from libai.runtime.missing_ops import overwrite

Op = Callable[..., Any]


def install() -> None:
    for owner, name in (flow, "matmul"), (flow._C, "matmul"), (Tensor, "matmul"), (Tensor, "__matmul__"):
        setattr(owner, name, _safe_on_few_rows(getattr(owner, name)))
    for owner in flow, Tensor:
        owner.index_add = _with_a_gradient(owner.index_add)
        owner.index_add_ = _in_place_with_a_gradient(owner.index_add_)
        if flow.env.get_world_size() > 1:
            owner.nonzero, owner.argwhere = _nonzero(owner.nonzero), _nonzero(owner.argwhere)
            owner.masked_select = _masked_select(owner.masked_select)
    if flow.env.get_world_size() > 1:
        Tensor.__getitem__, Tensor.__setitem__ = _by_mask(Tensor.__getitem__), _by_mask(Tensor.__setitem__)
        flow.where = _where(flow.where)


def _is_shared(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_global and not x.is_lazy


def _places(mask: Tensor, as_tuple: bool) -> Any:
    found = np.argwhere(mask.detach().numpy())
    where = dict(dtype=flow.int64, placement=mask.placement, sbp=[flow.sbp.broadcast] * len(mask.sbp))
    return (
        tuple(flow.tensor(axis.copy(), **where) for axis in found.T)
        if as_tuple
        else flow.tensor(found, **where)
    )


def _nonzero(op: Op) -> Op:
    def nonzero(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_shared(input):
            return op(input, *args, **kwargs)
        return _places(input, as_tuple=kwargs.get("as_tuple", args == (True,)))

    return nonzero


def _where(op: Op) -> Op:
    def where(condition: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not _is_shared(condition):
            return op(condition, *args, **kwargs)
        return _places(condition, as_tuple=True)

    return where


def _masked_select(op: Op) -> Op:
    def masked_select(input: Tensor, mask: Tensor) -> Tensor:
        return input[_places(mask.expand(*input.shape), True)] if _is_shared(mask) else op(input, mask)

    return masked_select


def _by_mask(op: Op) -> Op:
    def index(x: Tensor, key: Any, *value: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        masks = [_is_shared(part) and part.dtype == flow.bool and part.ndim > 0 for part in parts]
        if any(masks):
            pairs = zip(parts, masks, strict=True)
            key = sum((_places(part, True) if is_mask else (part,) for part, is_mask in pairs), ())
        return op(x, key, *value)

    return index


def _safe_on_few_rows(op: Op) -> Op:
    """A product over an empty axis leaves its result uninitialised. The weight gradient of an expert that got no
    rows is such a product, and so is its share on a rank that got none. So too few rows are padded with zeros."""
    world_size = flow.env.get_world_size()

    @functools.wraps(op)
    def matmul(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if input.ndim < 2 or input.is_lazy or (rows := input.shape[0]) >= world_size and input.numel():
            return op(input, other, *args, **kwargs)
        if args or kwargs.get("transpose_a"):
            return op(input, other, *args, **kwargs)
        if not input.shape[-1]:
            return flow.zeros_like(op(input.detach(), other.detach(), **kwargs)) + 0 * (
                input.sum() + other.sum()
            )
        least = input.placement.ranks.size if input.is_global and input.ndim == 2 else 1
        if rows >= least or other.ndim != 2 or not (flow.is_grad_enabled() and other.requires_grad):
            return op(input, other, **kwargs)
        shape, where = (least - rows, *input.shape[1:]), dict(device=input.device)
        if input.is_global:
            where = dict(placement=input.placement, sbp=[flow.sbp.broadcast] * len(input.sbp))
            input = input.to_global(sbp=where["sbp"])
        return op(flow.cat([input, flow.zeros(shape, dtype=input.dtype, **where)]), other, **kwargs)[:rows]

    return matmul


def _with_a_gradient(op: Op) -> Op:
    """OneFlow's `index_add` has no backward pass, and its `scatter_add` has."""

    def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
        if not (flow.is_grad_enabled() and (input.requires_grad or source.requires_grad)):
            return op(input, dim, index, source, alpha)
        shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
        if not index.numel():
            return input + 0 * source.sum()
        return flow.scatter_add(input, dim, index.reshape(shape).expand(*source.shape), source * alpha)

    return index_add


def _in_place_with_a_gradient(op: Op) -> Op:
    def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
        if not (flow.is_grad_enabled() and (input.requires_grad or source.requires_grad)):
            return op(input, dim, index, source, alpha)
        return overwrite(input, input.clone().index_add(dim, index, source, alpha))

    return index_add_
