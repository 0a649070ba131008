"""torch.distributed.pipelining on 2 gloo ranks of one core each.

torch_pipeline.py SCHEDULE MICRO_BATCHES STEPS BATCH LAYERS WIDTH HEADS LENGTH VOCABULARY
"""

import json
import os
import sys
import tempfile
import time

import torch
from torch import distributed, nn
from torch.distributed import pipelining

from benchmarks.peers.torch_models import Block, Embeddings, loss_of
from benchmarks.workloads import Workload


def rank_main(rank, rendezvous, name, micro_batches, steps, batch, layers, width, heads, length, vocabulary):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    w = Workload("gpt", batch, length, layers, width, heads, 4 * width, vocabulary)
    embeddings, blocks = Embeddings(w), [Block(w) for _ in range(layers)]
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))
    count, own = (4, [rank, 3 - rank]) if name == "dualpipev" else (2, [rank])
    each = len(blocks) // count
    modules = [
        nn.Sequential(
            *[embeddings] * (s == 0), *blocks[s * each : (s + 1) * each], *[head] * (s == count - 1)
        )
        for s in own
    ]
    stages = [
        pipelining.PipelineStage(m, s, count, torch.device("cpu")) for m, s in zip(modules, own, strict=True)
    ]
    if name == "dualpipev":
        schedule = pipelining.ScheduleDualPipeV(stages, micro_batches, loss_fn=loss_of)
    else:
        schedule = pipelining.Schedule1F1B(stages[0], micro_batches, loss_fn=loss_of)
    parameters = [p for module in modules for p in module.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        tokens = torch.randint(vocabulary, (batch, length + 1))
        schedule.step(
            *[tokens[:, :-1].contiguous()] * (0 in own), target=tokens[:, 1:] if count - 1 in own else None
        )
        squares = nn.utils.get_total_norm([p.grad for p in parameters]) ** 2
        distributed.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(parameters, 1.0, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)

    if rank == 0:
        print(json.dumps(seconds))
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            rank_main, (f"{folder}/ranks", sys.argv[1], *map(int, sys.argv[2:])), nprocs=2
        )
