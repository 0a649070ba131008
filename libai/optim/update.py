"""One optimizer update from accumulated gradients: reduce, clip, step. Eager and graph mode share it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from libai import kernels, parallel
from libai.parallel import shards
from libai.runtime import flow


def trainable_parameters(optimizer: Any) -> list[flow.Tensor]:
    return [p for group in optimizer.param_groups for p in group.parameters if p.requires_grad]


def update_sbp(parameter: flow.Tensor) -> list:
    """How a parameter's reduced gradient and optimizer state lie: under ZeRO, split among data ranks."""
    axes = parallel.sbp_by_axis(parameter)
    if parallel.get_mesh().zero_stage and axes["data"] == flow.sbp.broadcast:
        return parallel.zero_sbp(parameter.shape, axes["tensor"])
    return list(parameter.sbp)


def create_moments(optimizer: Any) -> None:
    """Create Adam's moments now, so that under ZeRO a checkpoint is loaded into shards and never held whole."""
    if isinstance(optimizer, flow.optim.Adam | flow.optim.AdamW):
        for parameter in trainable_parameters(optimizer):
            where = dict(dtype=parameter.dtype, placement=parameter.placement, sbp=update_sbp(parameter))
            for slot in "exp_avg", "exp_avg_sq":
                optimizer._state[parameter][slot] = flow.zeros(parameter.shape, **where)


def split_gradients_at_once(optimizer: Any) -> None:
    """ZeRO 2 in eager mode: reduce each gradient to its shard as it arrives, so that none is held whole."""
    if parallel.get_mesh().zero_stage == 2:
        for parameter in trainable_parameters(optimizer):
            if not parallel.same_sbp(sbp := update_sbp(parameter), parameter.sbp):
                parameter.register_hook(lambda gradient, sbp=sbp: gradient.to_global(sbp=sbp))


@contextlib.contextmanager
def gradients_left_partial() -> Iterator[None]:
    """OneFlow would all-reduce the gradients in every backward pass; `apply_gradients` does it once."""
    guard = flow._oneflow_internal.GlobalParamGradSyncMode(False)
    try:
        yield
    finally:
        del guard


def apply_gradients(optimizer: Any) -> float:
    """Update the parameters from their `grad`, which is consumed. Returns the norm before clipping.

    Nothing is updated if that norm is not finite. Every rank must call this.
    """
    with flow.no_grad():
        for parameter in trainable_parameters(optimizer):
            if parameter.grad is not None and not parallel.same_sbp(
                parameter.grad.sbp, sbp := update_sbp(parameter)
            ):
                parameter.grad = parameter.grad.to_global(sbp=sbp)
        norm, scales = _clipping(optimizer)
        if math.isfinite(norm):
            with _scaled_gradients(optimizer, scales), _on_zero_shards(optimizer):
                optimizer.step()
    for parameter in trainable_parameters(optimizer):
        parameter.grad = None
    return norm


def _gradients(groups: Any) -> list[flow.Tensor]:
    return [p.grad for group in groups for p in group.parameters if p.grad is not None]


def _clipping(optimizer: Any) -> tuple[float, list[float]]:
    """One norm over all groups that clip, on all ranks, and each group's factor. OneFlow takes a norm for each."""
    clipped = [group for group in optimizer.param_groups if group._enable_clip_grad]
    norms = {
        order: _norm(_gradients(clipped or optimizer.param_groups), order)
        for order in sorted({float(group["clip_grad_norm_type"]) for group in clipped} or {2.0})
    }
    scales = [
        min(1.0, group["clip_grad_max_norm"] / (norms[float(group["clip_grad_norm_type"])] + 1e-6))
        if group._enable_clip_grad
        else 1.0
        for group in optimizer.param_groups
    ]
    return next(iter(norms.values())), scales


@contextlib.contextmanager
def _scaled_gradients(optimizer: Any, scales: list[float]) -> Iterator[None]:
    """For one step. Adam's kernel takes a factor, which saves a pass, but OneFlow's optimizers never pass one."""
    plain_adam = type(optimizer) in (flow.optim.Adam, flow.optim.AdamW)
    update = flow._C.dispatch_adam_update
    if plain_adam and len(set(scales)) == 1 and not any(group["fused"] for group in optimizer.param_groups):
        flow._C.dispatch_adam_update = functools.partial(update, scale=scales[0])
    else:
        for group, scale in zip(optimizer.param_groups, scales, strict=True):
            for gradient in _gradients([group]) if scale < 1 else ():
                if parallel.get_rank() in gradient.placement.ranks:
                    gradient.to_local().mul_(scale)
    try:
        yield
    finally:
        flow._C.dispatch_adam_update = update


def _norm(gradients: list[flow.Tensor], order: float) -> float:
    held = [g.to_local() for g in gradients if shards.is_first_replica(g)]
    if order == 2:
        parts = [kernels.sum_of_squares(g) for g in held]
    else:
        parts = [
            (g.abs().max() if order == math.inf else g.abs().pow(order).sum()).reshape(1)
            for g in held
            if g.numel()
        ]
    values = shards.read_local(flow.cat([part.to(flow.float64) for part in parts])) if parts else np.zeros(1)
    if order == math.inf:
        return float(parallel.all_gather_array(values.max(keepdims=True)).max())
    return float(parallel.all_gather_array(values.sum(keepdims=True)).sum() ** (1 / order))


@contextlib.contextmanager
def _on_zero_shards(optimizer: Any) -> Iterator[None]:
    """ZeRO 1 and 2: for one step, show the optimizer shards in place of whole parameters."""
    swapped = []
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group.parameters):
            if parameter.grad is None or parallel.same_sbp(parameter.grad.sbp, parameter.sbp):
                continue
            sbp, state = parameter.grad.sbp, optimizer._state[parameter]
            shard = parameter.detach().to_global(sbp=sbp).requires_grad_()
            shard.grad, parameter.grad = parameter.grad, None
            for slot, value in state.items():
                if isinstance(value, flow.Tensor) and value.shape == parameter.shape:
                    state[slot] = value.to_global(sbp=sbp)
            group.parameters[index], optimizer._state[shard] = shard, state
            swapped.append((group, index, parameter))
    try:
        yield
    finally:
        for group, index, parameter in swapped:
            shard, group.parameters[index] = group.parameters[index], parameter
            del optimizer._state[shard]
            shards.copy_into(parameter, shard.detach().to_global(sbp=parameter.sbp))
