"""A pipeline schedule as plain data, and the costs that it is timed with."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from libai.errors import ConfigError


class Action(NamedTuple):
    """One piece of work on one micro-batch.

    A rank's list has the kinds "F" (forward), "B" (backward), "I" (backward for the inputs only) and "W"
    (the weight gradients that this chunk's "I" left). A merged order adds "f" (the stage receives its
    activations from the one before) and "g" (the stage sends its input gradients back to that one).
    """

    kind: str
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.micro_batch}"


# Rank, action, start and end.
Span = tuple[int, Action, float, float]


@dataclass(frozen=True)
class Schedule:
    """`owners[s]` is the pipeline rank of stage s, and `actions[r]` is what rank r does in one update.

    `paired` holds the forwards that could overlap the backward after them; see `Costs.pair`.
    """

    name: str
    owners: tuple[int, ...]
    actions: tuple[tuple[Action, ...], ...]
    micro_batches: int
    paired: frozenset[Action] = frozenset()

    @property
    def ranks(self) -> int:
        return len(self.actions)

    @property
    def stages(self) -> int:
        return len(self.owners)


@dataclass(frozen=True)
class Costs:
    """Times for one micro-batch through one rank's whole share of the model; of two chunks, each costs half.

    `backward` includes `weight`. `transfer` is one message between two ranks, whatever the chunks.
    `pair` is a forward and a backward overlapped; None runs them in turn, as the runner does.
    `stage_sizes` gives the stages' relative costs where they are not equal.
    """

    forward: float = 1.0
    backward: float = 2.0
    weight: float = 1.0
    transfer: float = 0.0
    pair: float | None = None
    stage_sizes: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        positive = [("forward", self.forward), ("backward", self.backward), ("pair", self.pair)]
        for name, value in positive + [("stage_sizes", size) for size in self.stage_sizes or ()]:
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"The cost {name} must be a number above 0, not {value}.")
        if not 0 <= self.transfer < math.inf:
            raise ConfigError(f"The cost transfer must be a number of at least 0, not {self.transfer}.")
        if not 0 <= self.weight <= self.backward:
            raise ConfigError(
                f"The cost weight is part of backward, so it must be from 0 to {self.backward}, "
                f"not {self.weight}."
            )

    def shares(self, schedule: Schedule) -> list[float]:
        """Each stage's size, where an even share of the model for one rank is 1."""
        sizes = self.stage_sizes or (1.0,) * schedule.stages
        if len(sizes) != schedule.stages:
            raise ConfigError(
                f"stage_sizes has {len(sizes)} entries, but {schedule.name} has {schedule.stages} stages."
            )
        total = sum(sizes)
        return [size * schedule.ranks / total for size in sizes]

    def durations(self, schedule: Schedule) -> dict[str, list[float]]:
        """The time of a computation, by kind and stage."""
        whole = {"F": self.forward, "B": self.backward, "I": self.backward - self.weight, "W": self.weight}
        shares = self.shares(schedule)
        return {kind: [cost * share for share in shares] for kind, cost in whole.items()}
