"""On two or four ranks: loader subclasses and the original's checkpoints give transformers' scores."""

import sys
from pathlib import Path

import oneflow as flow
import pytest

from libai.checkpoint import Checkpointer
from libai.errors import HubError
from libai.utils import distributed as dist
from tests.hub.cases import TINY, error
from tests.hub.own_loaders import FITTING, StepByStep, Writer, WriterCheckpointLoader, WriterLoader, sizes

TENSOR, PIPELINE = dict(tensor_parallel_size=2), dict(pipeline_parallel_size=2, pipeline_num_layers=2)
LAYOUTS = [(TENSOR, 0), (PIPELINE, 0), ({}, 3)]
if dist.get_world_size() == 4:
    LAYOUTS = [(TENSOR, 3), (PIPELINE, 0), (TENSOR | PIPELINE, 0)]
saved = Path(sys.argv[1], "model_final")
saved.mkdir(exist_ok=True)

for number, (layout, zero_stage) in enumerate(LAYOUTS):
    dist.setup_dist_util(dict(layout), zero_stage=zero_stage)
    model = WriterLoader(Writer, cfg := sizes(), TINY / "gpt2", dropout=0.25).load()
    assert cfg == sizes(**FITTING, dropout=0.25) and error(model, "gpt2") < 1e-5, layout
    assert error(StepByStep(Writer, sizes(), TINY / "gpt2").load(), "gpt2") < 1e-5, layout

    if number == 0:  # as the original saves: split tensors, gathered by `flow.save`
        flow.save(model.state_dict(), str(saved / "model"), global_dst_rank=0)
        dist.synchronize()
    assert error(WriterCheckpointLoader(Writer, cfg, saved / "model").load(), "gpt2") < 1e-5, layout
    Checkpointer(fresh := Writer(cfg)).resume_or_load(saved, resume=False)
    assert error(fresh, "gpt2") < 1e-5, layout

# A hook fails on rank 0 alone, and no rank is left waiting.
with pytest.raises(KeyError if dist.is_main_process() else HubError, match="n_embd"):
    WriterLoader(Writer, sizes(), TINY / "bert").load()
