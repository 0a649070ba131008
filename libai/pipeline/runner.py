"""The eager forward and backward passes of one update, in the order that a schedule gives."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from libai import parallel
from libai.layers import WeightGradStore
from libai.layers.micro_batch import MicroBatch, micro_batches_of_update
from libai.models.contract import as_outputs, check_fields, raise_faults, total_loss
from libai.optim.update import gradients_left_partial
from libai.parallel import shards
from libai.pipeline.cut import Passage, TiedWeights, cutting
from libai.pipeline.module_state import ModuleState
from libai.pipeline.order import merged_order
from libai.pipeline.schedules import Action, build_schedule
from libai.runtime import flow, nn


@functools.cache
def _order(name: str, ranks: int, micro_batches: int, chunks: int) -> list[Action]:
    return merged_order(build_schedule(name, ranks, micro_batches, chunks))


class Runner:
    """Leaves the update's gradients, not yet reduced among data ranks, in the parameters' `grad`."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._tied = model, TiedWeights()
        # Set this to a list to collect (pipeline rank, action, start, end). It makes each action finish first.
        self.spans: list[tuple[int, Action, float, float]] | None = None

    def __call__(
        self, batches: Sequence[Mapping[str, Any]], seed: int, first_sample: int
    ) -> dict[str, list[flow.Tensor]]:
        """Returns each output's value in each micro-batch."""
        check_fields(self._model, list(batches[0]))
        micro_batches = micro_batches_of_update(batches, seed, first_sample)
        outputs: dict[str, list[flow.Tensor]] = {}

        def forward(micro: MicroBatch) -> flow.Tensor:
            with micro.activate():
                returned = as_outputs(self._model(**micro.fields), micro)
            loss = total_loss(returned)
            for key, value in returned.items():
                outputs.setdefault(key, []).append(value.detach())
            micro.token_counts.clear()
            return loss if len(batches) == 1 else loss / len(batches)

        with gradients_left_partial():
            if parallel.get_mesh().num_stages == 1:
                for micro in micro_batches:
                    forward(micro).backward()
            else:
                self._pipeline([Passage(functools.partial(forward, m), self._tied) for m in micro_batches])
        raise_faults([fault for micro in micro_batches for fault in micro.faults], batches)
        return outputs

    def _pipeline(self, passages: list[Passage]) -> None:
        mesh = parallel.get_mesh()
        order = _order(
            mesh.pipeline_schedule, mesh.pipeline_parallel_size, len(passages), mesh.pipeline_chunks
        )
        split = {(action.stage, action.micro_batch) for action in order if action.kind == "I"}
        state, own = (
            ModuleState(self._model),
            mesh.coordinate("pipeline", parallel.get_rank()),
        )
        self._tied.lend()
        try:
            with cutting():
                for action in order:
                    start = time.time()
                    with WeightGradStore.deferring((action.stage, action.micro_batch) in split):
                        _perform(action, passages[action.micro_batch], state)
                    # On a CPU, OneFlow would reorder queued work and transfers, and so undo the schedule.
                    if self.spans is not None or mesh.device_type == "cpu":
                        shards.wait_for_ops()
                    computed_here = action.kind.isupper() and mesh.stage_owners[action.stage] == own
                    if self.spans is not None and computed_here:
                        self.spans.append((own, action, start, time.time()))
        except BaseException:
            WeightGradStore.clear()
            raise
        self._tied.return_gradients()


def _perform(action: Action, passage: Passage, state: ModuleState) -> None:
    kind, stage, micro_batch = action
    if kind in "Ff":
        # Where no gradient flows there is no cut, and an earlier action has done this stage's work.
        if not passage.dead and passage.stage == stage:
            state.run(micro_batch, passage.switch)
            if passage.dead:
                state.forget(micro_batch)
    elif kind == "g":
        passage.send_gradients(stage)
    elif kind == "W":
        WeightGradStore.pop((stage, micro_batch))
    else:
        passage.backward(stage)
        if kind == "I":
            WeightGradStore.flush((stage, micro_batch))
