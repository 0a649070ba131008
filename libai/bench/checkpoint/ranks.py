"""What each rank of one case does: build the state, then save or load it between barriers."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from libai import parallel
from libai.bench.checkpoint.cases import STRATEGIES, Sizes
from libai.checkpoint import Checkpointer
from libai.layers import Linear, VocabEmbedding
from libai.layers.initializers import Normal
from libai.layers.parameters import create_parameter
from libai.parallel.shards import wait_for_ops
from libai.runtime import flow, nn
from libai.utils.memory import peak_memory

_RANDOM = Normal(0.02)


def build_state(sizes: Sizes) -> tuple[nn.Module, Any]:
    """Llama's tensors, with no forward pass, and an AdamW whose moments are random."""
    width, dtype = sizes.hidden_size, flow.bfloat16

    def linear(inputs: int, outputs: int, split: str) -> Linear:
        return Linear(inputs, outputs, bias=False, parallel=split, init_method=_RANDOM, dtype=dtype)

    def norm() -> nn.Parameter:
        return create_parameter((width,), _RANDOM, 0, dtype=dtype)

    model = nn.Module()
    model.embed_tokens = VocabEmbedding(sizes.vocab_size, width, init_method=_RANDOM, dtype=dtype)
    model.layers = nn.ModuleList(nn.Module() for _ in range(sizes.num_layers))
    for block in model.layers:
        block.input_layernorm, block.post_attention_layernorm = norm(), norm()
        for name, *shape in sizes.projections():
            block.add_module(name, linear(*shape))  # type: ignore[arg-type]
    model.norm, model.lm_head = norm(), linear(width, sizes.vocab_size, "col")

    optimizer = flow.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        like = dict(dtype=dtype, placement=parameter.placement, sbp=parameter.sbp)
        for slot in "exp_avg", "exp_avg_sq":
            optimizer.state[parameter][slot] = _RANDOM(flow.empty(parameter.shape, **like))
    return model, optimizer


def drop_from_page_cache(folder: str | Path) -> None:
    """So that a load reads the disk. A URL matches no files here."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measure(work: Callable[[], Any]) -> dict[str, float]:
    wait_for_ops()
    network, cpu = psutil.net_io_counters(), time.process_time()
    parallel.synchronize()
    start = time.time()
    work()
    parallel.synchronize()
    end, cpu, after = time.time(), time.process_time() - cpu, psutil.net_io_counters()
    ranks = parallel.all_gather_py_object((start, end, cpu, peak_memory()))
    starts, ends, cpus, peaks = zip(*ranks, strict=True)
    return dict(
        start=min(starts),
        end=max(ends),
        cpu_seconds=sum(cpus),
        memory=sum(peaks),
        received=after.bytes_recv - network.bytes_recv,
        sent=after.bytes_sent - network.bytes_sent,
    )


def main() -> None:
    """`sys.argv[1]` is a job file, beside which rank 0 leaves rounds.json."""
    job = json.loads((path := Path(sys.argv[1])).read_text())
    strategy, folder = STRATEGIES[job["strategy"]], job["folder"]
    parallel.setup_dist_util(dict(job["layout"], device_type="cpu"), zero_stage=3 * strategy.split)
    flow.manual_seed(0)
    model, optimizer = build_state(Sizes(**job["sizes"]))
    options = dict(consolidated=strategy.consolidated, storage_options=job["storage_options"])
    checkpointer = Checkpointer(model, folder, optimizer=optimizer, **options)
    checkpointer.claim(resume=True)

    rounds = []
    for _ in range(job["rounds"]):
        if job["reads"]:
            drop_from_page_cache(folder)
            rounds.append(_measure(lambda: checkpointer.load(f"{folder}/checkpoint")))
        else:
            if checkpointer.has_checkpoint():
                checkpointer.delete("checkpoint")
            rounds.append(_measure(lambda: checkpointer.save("checkpoint", iteration=0)))
    if parallel.is_main_process():
        path.with_name("rounds.json").write_text(json.dumps(rounds))
