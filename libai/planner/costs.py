"""What a piece of a model costs one rank, in bytes and in seconds, under one way of sharing it out."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from libai.planner.machine import Machine
from libai.planner.shape import ModelShape, Piece, Weight

# Passes over memory in a forward and a backward pass together, for each byte that is kept for the latter.
_PASSES = {"cpu": 8, "cuda": 12}
_PASSES_OVER_SCORES = 13  # on a GPU; the CPU's kernel works on tiles that stay in its cache
_PASSES_OVER_LOGITS = 8
# A product reaches half of its best rate when it has this many rows, or this many features on a tensor rank.
_HALF_RATE_SIZE = {"cpu": 24, "cuda": 96}
_OPS_PER_WEIGHT = {"cpu": 3, "cuda": 1}  # in an update; twice as many under ZeRO
# The host's time for a layer's op, in bare eager ops: in a graph, eagerly, and eagerly on several ranks.
_GRAPH_OP, _EAGER_OP, _SPLIT_OP = 1.1, 2.5, 3.5
_OP_OF_ANOTHER_STAGE = (
    0.8  # as a share of a rank's own: the same Python runs, and only the kernel is left out
)
# On a CPU, an exchange in the middle of a pass takes as long as this many bare ops, besides its message.
_OPS_PER_INTERRUPTION = 80
# OneFlow exchanges along the first dimension only. On a CPU, reordering for another takes as long as the exchange.
_REORDERED = {"cpu": 2, "cuda": 1}
# Passes over the weights in which ZeRO cuts shards from them, and copies the gathered ones to where they are read.
_ZERO_PASSES = {"cpu": 16, "cuda": 3}
_BUCKET_BYTES = 2**23  # in which a CPU graph sums its flat buffer of gradients
# A CPU graph never reuses the buffers of an exchange, which are this many times the size of what is summed.
_GRAPH_EXCHANGE_BUFFERS = 5.5


class Split(NamedTuple):
    """Everything about a layout but its schedule."""

    data: int
    context: int
    tensor: int
    expert: int
    pipeline: int
    sequence: bool
    micro_batch: int
    zero: int
    recompute: bool
    graph: bool


class Held(NamedTuple):
    """The cost of a piece's weights. Like `Pass`, it holds numbers, or arrays with an entry for each stage."""

    weights: Any  # bytes, as tensor and expert parallelism leave them
    weight_shards: Any  # and under ZeRO
    gradients: Any
    gradient_shards: Any
    unsplit_gradients: Any
    gather: Any  # seconds to gather the weights from their shards
    reduce: Any  # seconds to reduce the gradients to their shards
    tensors: Any  # the number that are trained
    sharded_tensors: Any  # the number that ZeRO splits
    largest: Any  # bytes of one weight; this alone does not add up


class Pass(NamedTuple):
    """The cost of one micro-batch, forward and backward. The first four are bytes, and the others seconds."""

    kept: Any  # from the forward pass to the backward pass
    passing: Any  # needed besides, while this piece runs
    pinned: Any  # buffers that a graph never reuses
    sent: Any  # to the next stage
    compute: Any
    recompute: Any
    tensor: Any
    context: Any
    expert: Any
    weight_gradients: Any  # the part of `compute` that a schedule can defer


@dataclass(frozen=True)
class Costing:
    """The rules for one model on `ranks` ranks of one machine."""

    model: ModelShape
    machine: Machine
    ranks: int
    amp: bool = False
    tf32: bool = False
    bitwise: bool = False

    @cached_property
    def bandwidth(self) -> float:
        return self.machine.memory_gb_per_s * 1e9 * self.machine.devices_per_rank(self.ranks)

    @cached_property
    def flops(self) -> float:
        machine = self.machine
        rate = self.amp and machine.half_tflops or self.tf32 and machine.tf32_tflops or machine.tflops
        return rate * 1e12 * machine.matmul_efficiency * machine.devices_per_rank(self.ranks)

    @cached_property
    def _sharing(self) -> float:
        """How much slower a rank's one thread is, where there are more ranks than cores."""
        return 1 / min(self.machine.devices_per_rank(self.ranks), 1)

    @cached_property
    def _per_host(self) -> int:
        return self.machine.ranks_per_host(self.ranks)

    def op_seconds(self, split: Split) -> float:
        factor = _GRAPH_OP if split.graph else _SPLIT_OP if self.ranks > 1 else _EAGER_OP
        if not split.graph:  # every rank goes through the Python of all stages
            factor *= 1 + _OP_OF_ANOTHER_STAGE * (split.pipeline - 1)
        return self.machine.op_us * 1e-6 * factor * self._sharing

    def send(self, size: float, leaves_host: bool, messages: float = 1) -> float:
        machine = self.machine
        rate = leaves_host and machine.network_gb_per_s or machine.link_gb_per_s
        seconds = size / (rate * 1e9 * machine.link_efficiency) + messages * machine.latency_us * 1e-6
        return seconds * self._sharing

    def exchange(self, size: float, group: int, stride: int, count: float = 1, ring: bool = True) -> float:
        """Seconds for `count` gathers, scatters or all-to-alls of `size` bytes in all, among ranks `stride` apart."""
        if group == 1:
            return 0.0
        per_host, steps = self._per_host, count * math.log2(group)
        inside = self.send(size * (group - 1) / group, False, steps)
        if per_host == self.ranks or per_host % (group * stride) == 0:
            return inside
        # Rings leave a host over the links of all the group's ranks there. In an all-to-all each rank uses its own.
        near = min(max(per_host // stride, 1), group)
        leaving = size * (group - 1) / group / near if ring else size * (group - near) / group
        return max(inside, self.send(leaving, True, steps))

    def interruptions(self, count: Any) -> Any:
        """Seconds that `count` exchanges cost by standing inside a pass. A GPU's host queues them ahead."""
        each = 0 if self.machine.is_gpu else _OPS_PER_INTERRUPTION * self.machine.op_us * 1e-6
        return count * each * self._sharing

    def has_flat_gradients(self, split: Split) -> bool:
        """As `graph_memory.Gradients` decides it. Ranks sum such gradients in place, and in few messages."""
        return split.graph and not self.machine.is_gpu and not split.zero and split.data == self.ranks

    def flat_sum(self, size: Any) -> Any:
        return 2 * self.exchange(size, self.ranks, 1, size / _BUCKET_BYTES)

    def held(self, piece: Piece, split: Split) -> Held:
        each = [Held(*[0] * len(Held._fields)), *(self._held(weight, split) for weight in piece.weights)]
        return Held(*map(sum, zip(*each, strict=True)))._replace(largest=max(held.largest for held in each))

    def _held(self, weight: Weight, split: Split) -> Held:
        whole = math.prod(weight.shape) * weight.element_bytes
        spread = split.expert if weight.of_experts else 1
        size = whole / spread / (1 if weight.split_axis is None else split.tensor)
        replicas, stride = split.data // spread, split.tensor * split.context * spread
        shards = replicas if _zero_splits(weight, replicas, split) else 1
        among_data = self.exchange(size, replicas, stride)
        reduce = among_data + 2 * self.exchange(size, split.context, split.tensor)
        trained = weight.trained
        return Held(
            size,
            size / shards,
            size * trained,
            size / shards * trained,
            whole * trained,
            among_data,
            reduce * trained,
            trained,
            shards > 1,
            size,
        )

    def step_seconds(self, held: Held, split: Split) -> Any:
        """The gradient norm and the optimizer's step."""
        size = held.gradient_shards if split.zero else held.gradients
        traffic = size * (5 + 2 * self.model.state_copies + 3 * self.model.averaged)
        # A GPU's graph clears and fills its buffers.
        traffic = traffic + held.gradients * (
            4 * (split.graph and self.machine.is_gpu)
            + _ZERO_PASSES[self.machine.device] * (split.zero in (1, 2) or split.zero == 3 and split.graph)
        )
        ops = held.tensors * _OPS_PER_WEIGHT[self.machine.device] * (2 if split.zero else 1)
        return traffic / self.bandwidth + ops * self.op_seconds(split._replace(graph=False))

    def one_pass(self, piece: Piece, split: Split, held: Held) -> Pass:
        work, tensor, device = piece.work, split.tensor, self.machine.device
        on_gpu, samples = self.machine.is_gpu, split.micro_batch / split.context
        half = 2 if self.amp and on_gpu else 4
        positions = tensor if split.sequence else 1
        routed = samples * work.routed * (half + 4)
        kept = routed + samples * (4 * work.residual / positions + half * (work.whole + work.inner / tensor))
        scores = samples * work.scores / tensor * half * (0.75 if self.model.length >= 1024 else 1) * on_gpu
        logits = samples * work.logits / tensor * 4
        traffic = (
            _PASSES[device] * kept + _PASSES_OVER_SCORES * scores + _PASSES_OVER_LOGITS * logits * on_gpu
        )

        rows = samples * piece.tokens
        if work.routed:  # each expert's product has only its own rows
            rows *= work.routed / piece.tokens / piece.width * split.expert / self.model.experts
        size = _HALF_RATE_SIZE[device]
        rate = self.flops / (1 + size / rows + size * tensor / max(piece.width, 1) / 2)
        products = samples * (work.split_flops / tensor + work.whole_flops) / rate
        trained = 1 - work.frozen_flops / max(work.split_flops + work.whole_flops, 1)
        attention = samples * work.attention_flops / tensor / self.flops * 0.75  # a causal order hides some
        # Each backward pass adds to the gradients, and mixed precision narrows the weights for each pass.
        traffic += 3 * held.gradients + (2 * held.weights if half == 2 else 0)
        on_device = products * (2 + trained) + 3 * attention + traffic / self.bandwidth
        ops = work.ops + 2 * work.sums * (tensor > 1) * (2 if split.sequence else 1)
        on_host = 3 * ops * self.op_seconds(split) * (2 if half == 2 else 1)
        if work.routed and on_gpu:  # each expert's products are ops of their own, on local tensors
            on_host += 18 * self.model.experts / split.expert * self.machine.op_us * 1e-6
        compute = max(on_device, on_host) if on_gpu else on_device + on_host

        summed = samples * work.summed * half
        among_tensor = among_context = among_experts = 0.0
        if tensor > 1:  # a sum is a scatter and a gather, which sequence parallelism does at two places
            among_tensor = 2 * self.exchange(summed, tensor, 1, work.sums)
            among_tensor *= _REORDERED[device] if split.sequence else 1
            among_tensor += self.interruptions(work.sums * (2 if split.sequence else 1))
        if split.context > 1 and work.attended:
            attended = samples * work.attended / tensor * half * _REORDERED[device]
            among_context = self.exchange(attended, split.context, tensor, 4, ring=False)
            among_context += self.interruptions(4)
        if split.expert > 1 and routed:
            dispatched = 2 * samples * work.routed * 4
            among_experts = self.exchange(dispatched, split.expert, tensor * split.context, 3, ring=False)
            among_experts += self.interruptions(3)

        sent = samples * piece.tokens * piece.width * 4 / positions
        kept += scores
        passing = 2 * scores + kept * 0.25 * piece.is_block
        if on_gpu:
            kept, passing = kept + logits, passing + 2 * logits
        elif tensor > 1:
            kept += logits
        elif (
            split.pipeline > 1
        ):  # the fused head holds the logits or the table's gradient, whichever is smaller
            kept += logits * min(1, piece.width / (samples * piece.tokens))
        if half == 2:
            kept += (held.weights * (products > 0) + 4 * piece.borrowed / tensor) / 2
        recomputes = split.recompute and piece.is_block
        passes = 3 if recomputes else 2
        pinned = 0.0
        if split.graph and tensor > 1 and not on_gpu:
            pinned += _GRAPH_EXCHANGE_BUFFERS * summed * passes * (1.2 if split.sequence else 1)
        if split.graph and split.pipeline > 1:  # it keeps every result, of the backward pass too
            pinned += (kept + passing) * passes * (0.65 if on_gpu else 0.5)
        if recomputes:
            kept, passing = sent, passing + kept
        return Pass(
            kept,
            passing,
            pinned,
            sent,
            compute,
            compute / (2 + trained) * recomputes,
            among_tensor * passes,
            among_context * passes,
            among_experts * passes,
            min(products * trained, compute / 3),
        )


def _zero_splits(weight: Weight, replicas: int, split: Split) -> bool:
    """As `parallel.zero_sbp` and `experts.stack_zero_sbp` decide it."""
    if len(weight.shape) < 2:
        return False
    spread = weight.of_experts and split.expert > 1
    taken = weight.split_axis if split.tensor > 1 else None
    free = [weight.shape[axis] for axis in ((1, 2) if spread else (0, 1)) if axis != taken]
    may_be_uneven = not spread and split.tensor == split.context == 1
    return any(size % replicas == 0 or may_be_uneven and size >= replicas for size in free)
