"""What a graph holds beside the model, and the marks that it puts on the model's modules."""

import weakref
from collections.abc import Sequence
from typing import Any

from libai import parallel
from libai.errors import ModelError
from libai.kernels.gradient_buffers import clear_for_store, store, stores_partial_sums
from libai.layers.recompute import find_blocks
from libai.optim.update import update_sbp
from libai.parallel import shards
from libai.runtime import flow, nn

GraphModule = nn.graph.GraphModule
# Both by model.
_compiled: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()
_whole_weights: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()

# On a CPU a graph never reuses the buffers of an exchange between ranks, which needs several of the size of what is
# exchanged. So weights are gathered before it runs, and gradients are reduced after.


def whole_weights(model: nn.Module) -> dict[flow.Tensor, flow.Tensor]:
    """For each parameter that ZeRO 3 stores split, the whole one that all graphs of `model` compute with."""
    if model not in _whole_weights:
        _whole_weights[model] = whole = {}
        for p in model.parameters():
            if p.is_global and parallel.sbp_by_axis(p)["data"] != flow.sbp.broadcast:
                sbp = parallel.sbp_like(p, data=flow.sbp.broadcast)
                whole[p] = nn.Parameter(
                    flow.zeros(p.shape, dtype=p.dtype, placement=p.placement, sbp=sbp), p.requires_grad
                )
    return _whole_weights[model]


def gather_weights(model: nn.Module) -> None:
    for parameter, whole in whole_weights(model).items():
        shards.copy_into(whole, parameter.detach().to_global(sbp=whole.sbp))


def keep_storage(model: nn.Module) -> None:
    """A graph reads the memory that it was compiled with, so from now on `p.data = x` must write into it."""
    _compiled[model] = {p for p in model.parameters() if p.is_global}


def _set_data(parameter: flow.Tensor, value: flow.Tensor) -> None:
    if not any(parameter in parameters for parameters in _compiled.values()):
        flow.Tensor.data.__set__(parameter, value)
    elif value.is_global and (value.shape, value.dtype) == (parameter.shape, parameter.dtype):
        shards.copy_into(
            parameter, value.detach().to_global(placement=parameter.placement, sbp=parameter.sbp)
        )
    else:
        raise ModelError(
            f"A parameter of shape {tuple(parameter.shape)} is in a compiled graph, so its data can only be set to "
            "a global tensor of the same shape and type. Set graph.enabled=False to replace it."
        )


nn.Parameter.data = property(flow.Tensor.data.__get__, _set_data)


class Gradients(nn.Module):
    """A buffer for each parameter's gradient, which a graph fills and the optimizer then reads.

    The optimizer stays outside the graph, and so works the same way in both modes.
    """

    def __init__(self, parameters: Sequence[flow.Tensor]) -> None:
        super().__init__()
        self.owners = list(parameters)
        for index, p in enumerate(parameters):
            unreduced = parallel.sbp_like(p, data=flow.sbp.partial_sum)
            sbp = unreduced if stores_partial_sums(p) else update_sbp(p)
            self.register_buffer(
                f"of_{index}", flow.empty(p.shape, dtype=p.dtype, placement=p.placement, sbp=sbp)
            )

    def clear(self) -> None:
        for buffer in self.buffers():
            clear_for_store(buffer)


def store_gradient(buffer: flow.Tensor, gradient: flow.Tensor, scale: float) -> None:
    wanted, given = parallel.sbp_by_axis(buffer), parallel.sbp_by_axis(gradient)
    axis = shards.split_axis(wanted["tensor"])
    if (
        wanted["data"] != given["data"]
        and axis is not None
        and buffer.shape[axis] % parallel.get_tensor_parallel_size()
    ):
        # A graph aborts on an exchange among data ranks while the tensor ranks' shards are unequal.
        for data_sbp in given["data"], wanted["data"]:
            gradient = gradient.to_global(sbp=parallel.sbp(data=data_sbp))
    store(buffer, gradient, scale)


class StageMark(nn.Module):
    """One op that carries a stage's number. OneFlow extends it to every op on the same ranks, and then
    inserts the buffers that let micro-batches overlap."""

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return x + 0


def mark_recomputed(model: nn.Module, proxy: Any) -> list[str]:
    """Mark the blocks to recompute on a graph's proxy of `model`, and return their names."""
    if hasattr(type(model), "set_activation_checkpoint"):
        type(model).set_activation_checkpoint(proxy)
    else:
        blocks = {dict(model.named_modules())[name] for name in find_blocks(model)}
        for module in proxy.modules():
            if module.to(nn.Module) in blocks:
                module.to(GraphModule).activation_checkpointing = True
    marked = {m.to(nn.Module) for m in proxy.modules() if m.to(GraphModule).activation_checkpointing}
    return [name for name, module in model.named_modules() if module in marked]


def recomputed_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost blocks that a graph would recompute, for eager mode to do the same."""
    names = mark_recomputed(model, nn.graph.proxy.get_proxy_cls(model)(model))
    outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
    return [module for name, module in model.named_modules() if name in outermost]
