"""The memory and time of a whole layout: its pieces' costs, summed by stage and played through its schedule."""

import functools
from typing import Any, NamedTuple

import numpy as np

from libai.parallel.mesh import assign_layers
from libai.pipeline import Costs, Schedule, simulate
from libai.pipeline.schedules import draft_schedule
from libai.planner.costs import Costing, Held, Pass, Split
from libai.planner.machine import GIB

# After their first micro-batches these repeat one pattern, so a short update tells what a long one does.
STEADY_SCHEDULES = "1f1b", "zero_bubble", "interleaved", "dualpipev"
# What the allocator holds beyond the tensors, as a share of them.
_SPARE, _SPARE_ON_EAGER_GPU = 0.06, 0.12
_OVERLAP = 0.8  # of the activations or the gradients, whichever are less
_COMPILED_GRAPH = 50 * 2**20  # bytes on the host
# CPU ranks that meet within a pass go at the pace of whichever is slower just then. This is a share of their compute.
_WAITING = 0.12
_THROUGH_HOST = 3  # a graph's transfer between GPUs is a copy to the host, one between ranks, and one back


class Staging(NamedTuple):
    """A schedule, and the stage of each layer if that is given."""

    schedule: str = "1f1b"
    chunks: int = 2
    layer_stages: tuple[int, ...] | None = None


def simulated_steps(staging: Staging, ranks: int, steps: int) -> int:
    """How many of an update's `steps` micro-batches are played."""
    if ranks == 1:
        return 1
    return min(steps, 2 * ranks + steps % ranks) if staging.schedule in STEADY_SCHEDULES else steps


@functools.lru_cache(maxsize=512)
def _schedule(name: str, ranks: int, steps: int, chunks: int) -> tuple[Schedule, np.ndarray, np.ndarray]:
    """The schedule, and two matrices [rank, stage]: who owns a stage, and its micro-batches at the rank's peak."""
    schedule = draft_schedule(name, ranks, steps, chunks)
    peaks = np.zeros((ranks, schedule.stages))
    for rank, actions in enumerate(schedule.actions):
        live, count, most = [0] * schedule.stages, 0, 0
        for kind, stage, _ in actions:
            change = 1 if kind == "F" else 0 if kind == "I" else -1
            live[stage] += change
            if (count := count + change) > most:
                most, peaks[rank] = count, live
    return schedule, np.equal.outer(range(ranks), schedule.owners).astype(float), peaks


class Estimator:
    """Estimates layouts of one model. What they have in common is computed once."""

    def __init__(self, costing: Costing, global_batch: int) -> None:
        self.costing, self.global_batch = costing, global_batch
        self.kinds = list(dict.fromkeys(piece for _, piece in costing.model.pieces))
        self._places = [(index, self.kinds.index(piece)) for index, piece in costing.model.pieces]
        self.borrowed = 4 * sum(piece.borrowed for piece in self.kinds)
        self.counts = functools.cache(self._counts)
        self._held_by_kind = functools.cache(
            lambda split: np.array([costing.held(p, split) for p in self.kinds])
        )
        self._pass_by_kind = functools.cache(
            lambda split: np.array(
                [
                    costing.one_pass(p, split, Held(*h))
                    for p, h in zip(self.kinds, self.held_by_kind(split), strict=True)
                ]
            )
        )

    def held_by_kind(self, split: Split) -> np.ndarray:
        return self._held_by_kind(Split(*split[:4], 1, False, 1, 0, False, False))

    def pass_by_kind(self, split: Split) -> np.ndarray:
        return self._pass_by_kind(split._replace(zero=0))

    def _counts(self, owners: tuple[int, ...], custom: tuple[int, ...] | None) -> np.ndarray:
        """[stage, kind]: how many pieces of each kind a stage has."""
        stages = assign_layers(self.costing.model.layers, custom, owners)
        counts = np.zeros((len(owners), len(self.kinds)))
        for index, kind in self._places:
            counts[stages[index] if stages else 0, kind] += 1
        return counts

    def steps(self, split: Split) -> int:
        return self.global_batch // split.data // split.micro_batch

    def at_least(self, split: Split) -> tuple[float, float]:
        """Seconds and bytes that no schedule gets below: those of an even share of the model, which never waits."""
        share, steps = self.counts((0,), None)[0] / split.pipeline, self.steps(split)
        held, work = (
            Held(*(share @ self.held_by_kind(split)).tolist()),
            Pass(*(share @ self.pass_by_kind(split)).tolist()),
        )
        each, once = self.seconds(split, held, work)
        resident, kept = self.resident(split, held), work.kept * (min(steps, split.pipeline) + 1) / 2
        size = sum(resident.values()) + kept - self.overlap(split, kept, resident["gradients"])
        return steps * sum(each.values()) + sum(once.values()), size + self.costing.machine.process_gib * GIB

    def overlap(self, split: Split, activations: Any, gradients: Any) -> Any:
        """The bytes that serve twice: in a CPU's only backward pass, gradients take the place of activations."""
        if self.costing.machine.is_gpu or self.costing.bitwise or self.steps(split) > 1 or split.pipeline > 1:
            return 0
        return _OVERLAP * np.minimum(activations, gradients)

    def resident(self, split: Split, held: Held) -> dict[str, Any]:
        """The bytes that follow from the weights."""
        model, zero = self.costing.model, split.zero
        weights = held.weight_shards if zero == 3 else held.weights
        shards = held.gradient_shards if zero else held.gradients
        state = model.state_copies * shards + model.averaged * (shards if zero == 3 else held.gradients)
        stepped = shards * (zero in (1, 2))  # the optimizer steps on copies of the weights' shards
        if split.graph:
            weights = weights + held.weights * (zero == 3)
            # The buffers that a graph hands over, its sums over micro-batches, and the reduced gradients.
            # A CPU computes, sums and reduces them in those buffers. But its pipeline shares no memory, and so also
            # holds a micro-batch's own gradients.
            on_gpu, accumulates = self.costing.machine.is_gpu, self.steps(split) > 1
            own = 1 + (accumulates and not on_gpu) if split.pipeline > 1 else accumulates and on_gpu
            in_place = self.costing.has_flat_gradients(split)
            handed_over = shards if on_gpu else held.gradients  # a GPU's graph reduces before it stores
            reduced = shards * (split.data > 1 and not in_place)
            gradients = handed_over + held.gradients * own + reduced + stepped
        elif self.costing.bitwise:  # it sums in 64-bit integers, and has whole weights for the passes
            weights, gradients = weights + held.weights * (split.data > 1), 3 * held.gradients
        else:
            gradients = held.gradients if zero < 2 else shards + stepped
        if not model.elementwise and (zero or split.tensor > 1):  # it is given whole tensors for its step
            state = state + held.unsplit_gradients * (2 + model.state_copies)
        return {"weights": weights, "gradients": gradients, "optimizer": state}

    def seconds(self, split: Split, held: Held, work: Pass) -> tuple[dict[str, Any], dict[str, Any]]:
        """The time for each micro-batch, and that for the update as a whole, by what it is spent on."""
        each = {key: getattr(work, key) for key in ("compute", "recompute", "tensor", "context", "expert")}
        trained_gather = held.gather * held.gradients / (held.weights + 1e-9)
        costing, nothing = self.costing, 0 * held.reduce
        shards_in_passes = split.zero > 1 and not split.graph and not costing.bitwise
        if split.data > 1 and costing.has_flat_gradients(split):
            each["data"], data = nothing, costing.flat_sum(held.gradients)
        elif not shards_in_passes:
            gather = held.gather if split.zero == 3 else trained_gather
            each["data"], data = nothing, held.reduce * (1 + costing.bitwise) + gather
        else:
            gathers = 2 + split.recompute if split.zero == 3 else 0
            interruptions = costing.interruptions(held.sharded_tensors * (1 + gathers))
            each["data"] = held.reduce + held.gather * gathers + interruptions
            data = nothing if gathers else trained_gather
        in_lockstep = shards_in_passes or split.expert > 1 or split.data < costing.ranks
        if in_lockstep and not costing.machine.is_gpu:
            each["waiting"] = _WAITING * (work.compute + work.recompute)
        return each, {"data": data, "optimizer": costing.step_seconds(held, split)}


class Layout:
    """One split under one staging. Raises a ConfigError if the model or the batch is too small for the schedule.

    `memory` has the bytes of each pipeline rank, by what they hold.
    """

    def __init__(self, estimator: Estimator, split: Split, staging: Staging) -> None:
        self.split, self.staging, self.steps = split, staging, estimator.steps(split)
        self._estimator, costing = estimator, estimator.costing
        self.played = simulated_steps(staging, split.pipeline, self.steps)
        name, chunks = (staging.schedule, staging.chunks) if split.pipeline > 1 else ("1f1b", 2)
        self._schedule, self._owns, live = _schedule(name, split.pipeline, self.played, chunks)
        counts = estimator.counts(self._schedule.owners, staging.layer_stages)
        held, by_kind = estimator.held_by_kind(split), estimator.pass_by_kind(split)
        self._held, self._work = Held(*(counts @ held).T), Pass(*(counts @ by_kind).T)
        self._sent = max(Pass(*by_kind.T).sent)

        memory = {key: self._owns @ size for key, size in estimator.resident(split, self._held).items()}
        first, last = self._schedule.owners[0], self._schedule.owners[-1]
        self._lent = estimator.borrowed / split.tensor * (first != last)
        memory["weights"][last] += self._lent
        memory["gradients"][last] += self._lent
        has = self._owns @ counts > 0
        passing = (has * Pass(*by_kind.T).passing).max(axis=1)
        is_cpu_graph = split.graph and not costing.machine.is_gpu
        in_flight = min(self.steps, 2 * split.pipeline) if is_cpu_graph and split.pipeline > 1 else 1
        memory["activations"] = live @ self._work.kept + passing + self._owns @ self._work.pinned * in_flight
        memory["activations"] -= estimator.overlap(split, memory["activations"], memory["gradients"])
        # The largest weight's new gradient, before it is added to the sum, and one more copy in an exchange.
        largest = (has * Held(*held.T).largest).max(axis=1) * (2 if split.data * split.context > 1 else 1)
        spare = _SPARE_ON_EAGER_GPU if costing.machine.is_gpu and not split.graph else _SPARE
        memory["buffers"] = largest + spare * sum(memory.values()) + _COMPILED_GRAPH * is_cpu_graph
        memory["process"] = np.full(split.pipeline, costing.machine.process_gib * GIB)
        self.memory: dict[str, np.ndarray] = memory
        self.bytes_by_rank: np.ndarray = sum(memory.values())  # type: ignore[assignment]

    @functools.cached_property
    def _seconds(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """By stage. The runner overlaps no exchange with computing, so each is part of its stage's time."""
        split, costing, owners = self.split, self._estimator.costing, np.array(self._schedule.owners)
        each, once = self._estimator.seconds(split, self._held, self._work)
        leaves_host = costing.machine.hosts_for(costing.ranks) > 1
        transfer = costing.send(self._sent, leaves_host) * (
            _THROUGH_HOST if split.graph and costing.machine.is_gpu else 1
        )
        transfer += costing.interruptions(1)
        crossings = np.diff(owners) != 0
        each["pipeline"] = 2 * transfer * (np.append(crossings, 0) + np.append(0, crossings))
        lending = 2 * costing.send(self._lent, leaves_host) if self._lent else 0
        once["pipeline"] = np.full(len(owners), lending * split.pipeline / len(owners))
        return each, once

    def at_least(self) -> float:
        """Seconds that the simulation cannot get below: a rank's work, after the forward passes before its first."""
        each, once = (sum(part.values()) for part in self._seconds)
        start = np.append(0, np.cumsum(each))[self._owns.argmax(axis=1)] * self._forward_share
        return float((start + self.steps * (self._owns @ each)).max() + (self._owns @ once).max())

    @property
    def _forward_share(self) -> float:
        return 0.25 if self.split.recompute else 1 / 3

    @functools.cached_property
    def time(self) -> dict[str, float]:
        """The seconds of an update, by what the busiest rank spends them on."""
        each, once = self._seconds
        stages: Any = sum(each.values())
        busy = self._owns @ stages
        rank, idle = busy.argmax(), 0.0
        if self.split.pipeline > 1:
            mean, forward = float(busy.mean()), self._forward_share
            # A recomputed block runs its whole backward pass at once, so it has nothing to defer.
            weight = 0 if self.split.recompute else self._work.weight_gradients.sum() / self.split.pipeline
            costs = Costs(
                mean * forward, mean * (1 - forward), weight, stage_sizes=tuple((stages + 1e-12).tolist())
            )
            idle = max(simulate(self._schedule, costs).end_time - self.played * busy[rank], 0)
        time = {key: self.steps * float(self._owns[rank] @ part) for key, part in each.items()}
        last = (self._owns @ sum(once.values())).argmax()
        for key, part in once.items():
            time[key] = time.get(key, 0) + float(self._owns[last] @ part)
        return {**time, "idle": float(idle)}

    @property
    def seconds(self) -> float:
        return sum(self.time.values())
