"""Modules that a training graph holds beside the model, and the marks that it puts on the model's."""

from collections.abc import Sequence
from typing import Any

from libai.layers.recompute import find_blocks
from libai.optim.update import update_sbp
from libai.runtime import flow, nn

GraphModule = nn.graph.GraphModule


class Gradients(nn.Module):
    """A buffer for each parameter's gradient, which a graph fills and the optimizer then reads.

    A graph can write to state only through an optimizer, so it is given SGD over these buffers, with a
    rate of -1. The user's optimizer stays outside, and so works the same way in both modes.
    """

    def __init__(self, parameters: Sequence[flow.Tensor]) -> None:
        super().__init__()
        self.owners = list(parameters)
        for index, p in enumerate(parameters):
            zeros = flow.zeros(p.shape, dtype=p.dtype, placement=p.placement, sbp=update_sbp(p))
            self.register_parameter(f"of_{index}", nn.Parameter(zeros))

    def writer(self) -> Any:
        writer = flow.optim.SGD(list(self.parameters()), lr=0.0)
        writer.param_groups[0]["lr"] = -1.0
        return writer

    def zero(self) -> None:
        for buffer in self.parameters():
            buffer.detach().to_local().zero_()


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
