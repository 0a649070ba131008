"""Predicting a schedule's time and memory from its costs."""

from dataclasses import dataclass, field

from libai.errors import ConfigError
from libai.pipeline.actions import Costs, Schedule, Span
from libai.pipeline.check import play
from libai.pipeline.order import merged_order, play_blocking


@dataclass(frozen=True)
class Simulation:
    """One update. The tuples have an entry per rank.

    `idle` is the time not spent computing. A chunk is live from its F to its B or W: `peak_chunks` counts
    them, and `peak_activations` weighs them by size, with one micro-batch through a rank's share as 1.
    """

    end_time: float
    idle: tuple[float, ...]
    peak_chunks: tuple[int, ...]
    peak_activations: tuple[float, ...]
    spans: list[Span] = field(repr=False)

    @property
    def bubble(self) -> float:
        """The mean idle time of a rank."""
        return sum(self.idle) / len(self.idle)

    @property
    def idle_share(self) -> float:
        return self.bubble / self.end_time


def simulate(schedule: Schedule, costs: Costs | None = None, *, blocking: bool = False) -> Simulation:
    """Time a schedule with transfers that hold up no sender, as the papers do.

    With `blocking`, time its `merged_order` as the runner executes it: both ranks stop for each transfer.
    """
    costs = costs or Costs()
    if blocking:
        if costs.pair is not None:
            raise ConfigError(
                "The runner overlaps nothing, so a blocking simulation takes no cost of a pair."
            )
        spans = play_blocking(schedule, merged_order(schedule, costs), costs)
    else:
        scale = None if costs.pair is None else costs.pair / (costs.forward + costs.backward)
        spans = play(schedule, costs.durations(schedule), costs.transfer, scale)

    busy, counted_to = [0.0] * schedule.ranks, [0.0] * schedule.ranks
    for rank, action, start, end in spans:
        if end > counted_to[rank] and action[0] not in "fg":  # the halves of a pair share one interval
            busy[rank] += end - start
            counted_to[rank] = end
    end_time = max(counted_to)
    return Simulation(
        end_time,
        idle=tuple(max(end_time - time, 0.0) for time in busy),
        peak_chunks=tuple(map(int, _peaks(schedule, [1] * schedule.stages))),
        peak_activations=tuple(_peaks(schedule, costs.shares(schedule))),
        spans=spans,
    )


def _peaks(schedule: Schedule, sizes: list[float]) -> list[float]:
    peaks = []
    for actions in schedule.actions:
        live = peak = 0.0
        for kind, stage, _ in actions:
            if kind == "F":
                live += sizes[stage]
                if live > peak:
                    peak = live
            elif kind != "I":
                live -= sizes[stage]
        peaks.append(round(peak, 9))
    return peaks
