"""Every private name of OneFlow that LiBai uses, under a name of our own and with the reason for needing it."""

from collections.abc import Callable
from typing import Any

import oneflow as flow
from oneflow import nn

# Ops that have no public function.
identity = flow._C.identity  # a new tensor with the same values and gradient
gather = flow._C.gather  # looks up rows, also in a table that is split among ranks
amp_white_identity = flow._C.amp_white_identity  # asks a CUDA graph for half precision from here on

# OneFlow exports the base class of its schedulers under this name only.
LRScheduler = flow.optim.lr_scheduler._LRScheduler


def wait_for_ops() -> None:
    """Sleep until this rank's queued ops have run. `Tensor.numpy()` would spin on a core instead."""
    flow._oneflow_internal.eager.Sync()


def cuda_memory_used() -> int:
    """Bytes in use on this rank's GPU. OneFlow keeps no peak of its own."""
    return int(flow._oneflow_internal.GetCUDAMemoryUsed() * 2**20)


def apply_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Any:
    """An `autograd.Function` without the class, whose reference cycle would keep the inputs until a collection."""
    return flow._oneflow_internal.autograd.AutogradFunctionBase.apply(name, forward, backward, *inputs)


# A module's own tables, which can be written to and, unlike `named_parameters`, list tied and None entries.
def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
