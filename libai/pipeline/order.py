"""Merging the ranks' lists into the one order that the runner walks.

A transfer in OneFlow is a rendezvous: whichever rank comes first waits for the other. With one list for all
ranks that cannot deadlock, and a transfer may stand anywhere between the action that makes its tensor and
the one that uses it. Where it stands decides how long ranks wait, so that is searched for here.
"""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace

from libai.errors import ConfigError
from libai.pipeline.actions import Action, Costs, Schedule, Span
from libai.pipeline.check import play

# Times are whole ticks here, so that actions that end together compare equal and every host gets one answer.
_TICKS = 720_720
# Effort is counted in simulated actions, not seconds, for the same reason.
_EFFORT = 800_000
_NOISY_RUNS = 3


def merged_order(schedule: Schedule, costs: Costs | None = None) -> list[Action]:
    """Every rank's actions in their own order, with an "f" and a "g" per stage boundary and micro-batch.

    The result depends on nothing but the arguments, so ranks that pass the same ones agree.
    """
    search = _Search(schedule, costs or Costs())
    order = min(search.placements(), key=search.score)
    return [search.actions[step] for step in search.polish(order)]


def play_blocking(schedule: Schedule, order: Sequence[Action], costs: Costs) -> list[Span]:
    """Time a merged order. A transfer between two ranks has a span on each; within a rank it is free."""
    durations, owners = costs.durations(schedule), schedule.owners
    clocks = [0.0] * schedule.ranks
    spans: list[Span] = []
    for action in order:
        kind, stage, _ = action
        rank, peer = owners[stage], owners[stage - 1]
        if kind in durations:
            spans.append((rank, action, clocks[rank], clocks[rank] + durations[kind][stage]))
            clocks[rank] = spans[-1][3]
        elif rank != peer:
            start = max(clocks[rank], clocks[peer])
            clocks[rank] = clocks[peer] = end = start + costs.transfer
            spans += [(peer, action, start, end), (rank, action, start, end)]
    return spans


def _in_step(schedule: Schedule, ticks: dict[str, list[int]]) -> dict[Action, float] | None:
    """Start times when a forward also waits for the input of the backward after it, unless that deadlocks.

    Ranks that start everything at once drift out of phase, and then seldom pause at the same moment.
    This keeps them in phase for a small delay.
    """
    turn = schedule.stages - 1
    paired = schedule.paired or frozenset(
        a
        for row in schedule.actions
        for a, b in zip(row, row[1:], strict=False)
        if a.kind == "F" and b.kind in "BI" and (a[1:] != b[1:] or a.stage != turn)
    )
    try:
        spans = play(replace(schedule, paired=paired), ticks, pair_scale=1)
    except ConfigError:
        return None
    return {a: start if a in paired else end - ticks[a.kind][a.stage] for _, a, start, end in spans}


class _Search:
    """Steps are numbered, computations first and then transfers; an order is a list of those numbers."""

    def __init__(self, schedule: Schedule, costs: Costs) -> None:
        tick = costs.backward / _TICKS
        ticks = {k: [max(round(t / tick), 1) for t in row] for k, row in costs.durations(schedule).items()}
        spans = play(schedule, ticks)
        self.ranks, self.computations = schedule.ranks, len(spans)
        self.actions = [action for _, action, _, _ in spans]
        self.steps = [(rank, rank, end - start) for rank, _, start, end in spans]  # both ranks, and length
        self.ends: dict[int, tuple[int, int]] = {}  # transfer -> the steps that make and use its tensor
        self.timelines = [[start for _, _, start, _ in spans]]
        if in_step := _in_step(schedule, ticks):
            self.timelines.insert(0, [in_step[action] for action in self.actions])

        chunks = {(a.kind == "F", *a[1:]): step for step, a in enumerate(self.actions) if a.kind != "W"}
        for (forward, stage, micro), step in chunks.items():
            if stage > 0:
                neighbour = chunks[forward, stage - 1, micro]
                self.ends[len(self.steps)] = (neighbour, step) if forward else (step, neighbour)
                self.actions.append(Action("f" if forward else "g", stage, micro))
                a, b = schedule.owners[stage - 1], schedule.owners[stage]
                self.steps.append((a, b, round(costs.transfer / tick) if a != b else 0))

        # Real times are never the nominal ones. Of equally fast orders, take the one that minds that least.
        noise = random.Random(0)
        self.noisy = [
            [(a, b, round(length * (0.8 + 0.4 * noise.random()))) for a, b, length in self.steps]
            for _ in range(_NOISY_RUNS)
        ]
        self.effort = 0

    def finish(self, order: list[int], steps: Sequence[tuple[int, int, float]]) -> list[float]:
        """When each rank is done."""
        self.effort += len(order)
        clocks: list[float] = [0] * self.ranks
        for step in order:
            a, b, length = steps[step]
            clocks[a] = clocks[b] = (clocks[a] if clocks[a] > clocks[b] else clocks[b]) + length
        return clocks

    def score(self, order: list[int], limit: float = float("inf")) -> tuple[float, ...]:
        """The end time, then tie-breakers; those are skipped for an order that ends after `limit`."""
        end = max(self.finish(order, self.steps))
        if end > limit:
            return (end,)
        runs = [self.finish(order, steps) for steps in self.noisy]
        return end, sum(map(max, runs)), sum(map(sum, runs))

    def starts(self, order: list[int]) -> list[float]:
        clocks: list[float] = [0] * self.ranks
        starts: list[float] = [0] * len(order)
        for step in order:
            a, b, length = self.steps[step]
            starts[step] = max(clocks[a], clocks[b])
            clocks[a] = clocks[b] = starts[step] + length
        return starts

    def placements(self) -> Iterator[list[int]]:
        """First guesses: each rule on each timeline with free transfers, then on the timelines they gave."""
        timelines = self.timelines
        for _ in range(3):
            results = []
            for rule in ("quiet early", "quiet late", "early", "late"):
                for starts in timelines:
                    order = self.place(starts, rule)
                    yield order
                    results.append(order)
                    self.effort += 10 * len(order)
                if self.effort > _EFFORT:
                    return
            timelines = [self.starts(min(results, key=self.score))]

    def place(self, starts: list[float], rule: str) -> list[int]:
        """Give each transfer a time: as early or late as can be, or so among those when both ranks pause."""
        begins: list[list[float]] = [[] for _ in range(self.ranks)]
        stops: list[list[float]] = [[] for _ in range(self.ranks)]
        for step in range(self.computations):
            rank, _, length = self.steps[step]
            begins[rank].append(starts[step])
            stops[rank].append(starts[step] + length)

        def busy_for(rank: int, time: float) -> float:
            latest = bisect_left(begins[rank], time) - 1
            return max(stops[rank][latest] - time, 0) if latest >= 0 else 0

        keys: list[tuple[float, ...]] = [(starts[step], 2) for step in range(self.computations)]
        for step, (maker, user) in self.ends.items():
            a, b, _ = self.steps[step]
            first, last = starts[maker] + self.steps[maker][2], starts[user]
            time = last if rule.endswith("late") else first
            if rule.startswith("quiet") and a != b and first < last:
                pauses = [last]
                for row in (stops[a], stops[b]):
                    pauses += row[bisect_left(row, first) : bisect_right(row, last)]
                pauses.sort(reverse=rule.endswith("late"))
                time = min(pauses[:12], key=lambda t: max(busy_for(a, t), busy_for(b, t)))
            # Even boundaries before odd ones: transfers at one time then pair off and form no queue.
            keys.append((time, min(a, b) % 2, min(a, b)))
        return sorted(range(len(keys)), key=keys.__getitem__)

    def polish(self, order: list[int]) -> list[int]:
        """Move transfers while that helps and effort is left."""
        self.effort = 0
        best, improved = self.score(order), True
        while improved and self.effort < _EFFORT:
            improved = False
            order = sorted(order, key=self.starts(order).__getitem__)
            for transfer in [step for step in order if self.steps[step][0] != self.steps[step][1]]:
                for moved in self.moves(order, transfer):
                    if self.effort > _EFFORT:
                        return order
                    if (score := self.score(moved, best[0])) < best:
                        order, best, improved = moved, score, True
        return order

    def moves(self, order: list[int], transfer: int) -> Iterator[list[int]]:
        """Orders with `transfer` elsewhere: alone, and with those that the two ranks do straight after it."""
        pair = set(self.steps[transfer][:2])
        group = [transfer]
        for step in order[order.index(transfer) + 1 :]:
            ranks = set(self.steps[step][:2])
            if ranks == pair:
                group.append(step)
            elif ranks & pair:
                break
        for moving in [group[:1], group] if len(group) > 1 else [group]:
            rest = [step for step in order if step not in moving]
            self.effort += len(order)
            first = max(rest.index(self.ends[step][0]) for step in moving) + 1
            last = min(rest.index(self.ends[step][1]) for step in moving)
            for place in range(first, last + 1):
                if not pair.isdisjoint(self.steps[rest[place - 1]][:2]):
                    yield rest[:place] + moving + rest[place:]
