"""What one row of the results stands for: a model, a layout, and saving or loading."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MODEL_ID = "Llama-3.1-8B"


class Strategy(NamedTuple):
    short: str
    split: bool  # the state is split among the data ranks, as by ZeRO 3
    consolidated: bool
    tensor_parallel: bool = False


STRATEGIES = {
    "single": Strategy("sgl", split=False, consolidated=True),
    "ddp": Strategy("ddp", split=False, consolidated=True),
    "fsdp_sharded": Strategy("fsdp-shd", split=True, consolidated=False),
    "fsdp_full": Strategy("fsdp-full", split=True, consolidated=True),
    "model_parallel_sharded": Strategy("mp-shd", split=True, consolidated=False, tensor_parallel=True),
    "model_parallel_full": Strategy("mp-full", split=True, consolidated=True, tensor_parallel=True),
}


@dataclass(frozen=True)
class Sizes:
    num_layers: int = 32
    hidden_size: int = 4096
    vocab_size: int = 128256

    def projections(self) -> Iterator[tuple[str, int, int, str]]:
        """One block's matrices: name, inputs, outputs, and how tensor parallelism splits it."""
        width = self.hidden_size
        keys, inner = width // 4, width * 7 // 2  # 8 key heads to 32 query heads; 14336 to 4096
        for name, outputs in dict(q=width, k=keys, v=keys, gate=inner, up=inner).items():
            yield f"{name}_proj", width, outputs, "col"
        yield "o_proj", width, width, "row"
        yield "down_proj", inner, width, "row"

    @property
    def parameters(self) -> int:
        block = sum(inputs * outputs for _, inputs, outputs, _ in self.projections()) + 2 * self.hidden_size
        return self.num_layers * block + (2 * self.vocab_size + 1) * self.hidden_size

    @property
    def state_bytes(self) -> int:
        """The weights and AdamW's two moments, in bfloat16."""
        return 3 * 2 * self.parameters

    @property
    def suffix(self) -> str:
        """What differs from the whole model, such as `_l4_h512`."""
        letters = dict(num_layers="l", hidden_size="h", vocab_size="v")
        changed = {key: size for key, size in vars(self).items() if size != getattr(Sizes, key)}
        return "".join(f"_{letters[key]}{size}" for key, size in changed.items())


@dataclass(frozen=True)
class Layout:
    tensor_parallel_size: int
    data_parallel_size: int

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size


@dataclass(frozen=True)
class Case:
    scenario: str  # checkpoint_write or checkpoint_read
    axis: str
    strategy: str
    sizes: Sizes
    layout: Layout
    setup: Layout  # the layout that writes what a read case loads
    rounds: int

    @property
    def reads(self) -> bool:
        return self.scenario == "checkpoint_read"

    def id(self, storage: str) -> str:
        strategy = STRATEGIES[self.strategy]

        def label(layout: Layout) -> str:
            mesh = f"tp{layout.tensor_parallel_size}dp{layout.data_parallel_size}-"
            return f"{mesh * strategy.tensor_parallel}ws{layout.world_size}"

        source = f"-from-{label(self.setup)}" if self.setup != self.layout else ""
        verb = "load" if self.reads else "save"
        return (
            f"{verb}-llama_3_1_8b{self.sizes.suffix}-{strategy.short}-{label(self.layout)}{source}-{storage}"
        )
