"""Proving that a schedule is complete, keeps its dependencies and cannot deadlock."""

from collections.abc import Mapping, Sequence

from libai.errors import ConfigError
from libai.pipeline.actions import Action, Costs, Schedule, Span

# The lives that a chunk (one stage of one micro-batch) may have, as (so far, next kind) -> then.
_LIFE = {("", "F"): "F", ("F", "B"): "FB", ("F", "I"): "FI", ("FI", "W"): "FIW"}
_RULE = "Every stage takes every micro-batch through F then B, or through F, I and W."


def check_schedule(schedule: Schedule) -> None:
    """Raise a ConfigError that names the first fault. A schedule that passes also has a `merged_order`."""
    check_lists(schedule)
    play(schedule, Costs().durations(schedule))


def check_lists(schedule: Schedule) -> None:
    """Everything that can be seen in each rank's list alone; `play` finds the deadlocks."""
    check_owners(schedule.name, schedule.owners, schedule.ranks)
    owners, stages, count = schedule.owners, schedule.stages, schedule.micro_batches
    lives = [[""] * count for _ in owners]
    for rank, actions in enumerate(schedule.actions):
        for action in actions:
            kind, stage, micro = action
            if not (0 <= stage < stages and 0 <= micro < count):
                fault = f"there are {stages} stages and {count} micro-batches, counted from 0."
            elif owners[stage] != rank:
                fault = f"stage {stage} belongs to rank {owners[stage]}."
            elif life := _LIFE.get((lives[stage][micro], kind)):
                lives[stage][micro] = life
                continue
            else:
                fault = f"that chunk has had {', '.join(lives[stage][micro]) or 'nothing'} by then. {_RULE}"
            raise ConfigError(f"The schedule {schedule.name} gives rank {rank} {action}, but {fault}")
    for stage, row in enumerate(lives):
        for micro, life in enumerate(row):
            if life not in ("FB", "FIW"):
                raise ConfigError(
                    f"The schedule {schedule.name} is incomplete: stage {stage} runs "
                    f"{', '.join(life) or 'nothing'} for micro-batch {micro}. {_RULE}"
                )


def check_owners(name: str, owners: Sequence[int], ranks: int) -> None:
    if not owners or set(owners) != set(range(ranks)):
        raise ConfigError(
            f"The schedule {name} puts its stages on ranks {list(owners)}. "
            f"Each rank from 0 to {ranks - 1} needs a stage, and there are no other ranks."
        )


def play(
    schedule: Schedule,
    durations: Mapping[str, Sequence[float]],
    latency: float = 0,
    pair_scale: float | None = None,
) -> list[Span]:
    """Start every action as soon as its rank is free and its input has come; sending holds nobody up.

    With `pair_scale`, a pair waits for both inputs, takes that fraction of its two times and releases both
    outputs together. Raises a ConfigError on deadlock.
    """
    owners, last = schedule.owners, schedule.stages - 1
    # When a stage's input is there, or -1. The extra row takes what the first and last stages send on.
    activations, gradients = ([[-1.0] * schedule.micro_batches for _ in range(last + 2)] for _ in "fg")
    always: list[float] = [0] * schedule.micro_batches
    activations[0] = gradients[last] = always
    inputs = {"F": activations, "B": gradients, "I": gradients, "W": [always] * (last + 1)}
    delay = [latency if a != b else 0 for a, b in zip(owners, owners[1:], strict=False)] + [0]
    paired = schedule.paired if pair_scale else None

    spans: list[Span] = []
    clocks: list[float] = [0] * schedule.ranks
    places = [0] * schedule.ranks
    total, sweep = sum(map(len, schedule.actions)), list(enumerate(schedule.actions))
    while (before := len(spans)) < total:
        for rank, actions in sweep:
            place, clock = places[rank], clocks[rank]
            while place < len(actions):
                kind, stage, micro = action = actions[place]
                ready = inputs[kind][stage][micro]
                if ready < 0:
                    break
                group: tuple[Action, ...] = (action,)
                length = durations[kind][stage]
                if paired and pair_scale and action in paired:
                    other = actions[place + 1]
                    other_ready = inputs[other.kind][other.stage][other.micro_batch]
                    if other_ready < 0:
                        break
                    group, ready = (action, other), max(ready, other_ready)
                    length = (length + durations[other.kind][other.stage]) * pair_scale
                start = ready if ready > clock else clock
                clock = start + length
                for action in group:
                    kind, stage, micro = action
                    if kind == "F":
                        activations[stage + 1][micro] = clock + delay[stage]
                    elif kind != "W":
                        gradients[stage - 1][micro] = clock + delay[stage - 1]
                    spans.append((rank, action, start, clock))
                    place += 1
            places[rank], clocks[rank] = place, clock
        if len(spans) == before:
            stuck = [f"rank {r} at {row[places[r]]}" for r, row in sorted(sweep) if places[r] < len(row)]
            raise ConfigError(
                f"The schedule {schedule.name} deadlocks with {', '.join(stuck)}. A forward needs the "
                "forward of the stage before, and a backward needs the backward of the stage after."
            )
        sweep.reverse()  # activations and gradients travel in opposite directions
    return spans
