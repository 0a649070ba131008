"""The marks by which a graph knows its pipeline stages and the blocks to recompute."""

from typing import Any

from libai.layers.recompute import find_blocks
from libai.runtime import flow, nn
from libai.runtime.tracing import GraphModule, proxy_of


class StageMark(nn.Module):
    """One op that carries a stage's number. OneFlow extends it to every op on the same ranks, and then
    inserts the buffers that let micro-batches overlap."""

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return x + 0


def stage_marks(stages: int) -> nn.ModuleList:
    return nn.ModuleList([StageMark() for _ in range(stages)])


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
    names = mark_recomputed(model, proxy_of(model))
    outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
    return [module for name, module in model.named_modules() if name in outermost]
