"""Sharded saves and loads against a plain write, torch.distributed.checkpoint and a copy in memory.

    python benchmarks/checkpoint_speed.py --torch-python /path/to/env/bin/python [--ranks 2] [--gib 2]

All sides write the same number of bytes from the same number of processes, and fsync. They take turns in
each round, and a ratio is the median of the rounds' own ratios.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

ROWS, COLUMNS = 2048, 4096  # 32 MiB in float32
# what is measured, what it is held against, and the most that the ratio of their times may be
TARGETS = [
    ("save", "plain write", 1 / 0.8),
    ("save", "torch save", 1),
    ("save", "torch save, 2 threads", 1),
    ("load from disk", "torch load from disk", 1),
    ("load from cache", "torch load from cache", 1),
    ("first background stall", "copy to new memory", 1.2),
    ("later background stall", "copy to used memory", 1.2),
]


def torch_peer(rank, ranks, count, meeting):
    """Runs in PyTorch's interpreter, beside each of our ranks, and does what standard input says."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard

    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (ranks,))
    shards = (torch.rand(ROWS // ranks, COLUMNS) for _ in range(count))
    state = {str(index): DTensor.from_local(shard, mesh, [Shard(0)]) for index, shard in enumerate(shards)}
    print(torch.__version__, flush=True)
    for folder, threads in map(json.loads, sys.stdin):
        if threads:
            dcp.save(
                state, storage_writer=dcp.FileSystemWriter(folder, sync_files=True, thread_count=threads)
            )
        else:
            dcp.load(state, checkpoint_id=folder)
        print("done", flush=True)
    torch.distributed.destroy_process_group()


def on_ranks(args):
    import numpy as np

    from libai.bench.checkpoint.ranks import drop_from_page_cache
    from libai.checkpoint import Checkpointer
    from libai.parallel import shards
    from libai.runtime import flow, nn
    from libai.utils import distributed as dist

    rank, count, root = dist.get_rank(), round(args.gib * 32), Path(args.scratch)
    model, where = nn.Module(), (flow.placement.all("cpu"), [flow.sbp.split(0)])
    for index in range(count):
        values = np.random.default_rng([rank, index]).random((ROWS // args.ranks, COLUMNS), np.float32)
        setattr(
            model,
            f"w{index}",
            nn.Parameter(shards.from_local(flow.from_numpy(values), (ROWS, COLUMNS), *where)),
        )
        shards.wait_for_ops()
    arrays = [shards.read_local(parameter) for parameter in model.parameters()]
    seconds, peer = defaultdict(list), None
    if args.torch_python:
        command = [
            args.torch_python,
            __file__,
            "--peer",
            json.dumps([rank, args.ranks, count, f"{root}/meet"]),
        ]
        environment = dict(os.environ, GLOO_SOCKET_IFNAME="lo")
        peer = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        version = peer.stdout.readline().strip()
        if rank == 0:
            print(f"PyTorch {version}")

    def timed(name, work, *arguments):
        dist.synchronize()
        start = time.perf_counter()
        result = work(*arguments)
        dist.synchronize()
        seconds[name].append(time.perf_counter() - start)
        return result

    def clear(folder):
        dist.synchronize()
        if rank == 0:
            shutil.rmtree(folder)
            os.sync()

    def write_plainly(folder):
        folder.mkdir(exist_ok=True)
        with open(folder / str(rank), "wb") as file:
            for array in arrays:
                file.write(array.data)
            file.flush()
            os.fsync(file.fileno())

    def ask_torch(folder, threads=0):
        print(json.dumps([str(folder), threads]), file=peer.stdin, flush=True)
        if peer.stdout.readline() != "done\n":
            sys.exit("PyTorch's side failed.")

    def plain_turn():
        timed("plain write", write_plainly, root / "plain")
        clear(root / "plain")

    def our_turn():
        checkpointer = Checkpointer(model, root / "ours")
        timed("save", checkpointer.save, "a")
        drop_from_page_cache(root / "ours/a")
        for name in "load from disk", "load from cache":
            timed(name, checkpointer.load, root / "ours/a")
        clear(root / "ours/a")

    def torch_turn():
        timed("torch save, 2 threads", ask_torch, root / "torch", 2)
        clear(root / "torch")
        timed("torch save", ask_torch, root / "torch", 1)
        drop_from_page_cache(root / "torch")
        for name in "torch load from disk", "torch load from cache":
            timed(name, ask_torch, root / "torch")
        clear(root / "torch")

    def background_turn():
        copies = timed("copy to new memory", lambda: [array.copy() for array in arrays])
        timed("copy to used memory", lambda: [np.copyto(*pair) for pair in zip(copies, arrays, strict=True)])
        copies.clear()
        checkpointer = Checkpointer(model, root / "ours", background=True)
        for name in "first background stall", "later background stall":
            timed(name, checkpointer.save, "a")
            checkpointer.wait()
        clear(root / "ours/a")

    turns = [plain_turn, our_turn, background_turn] + [torch_turn] * bool(peer)
    for number in range(args.rounds):
        for turn in turns[number % len(turns) :] + turns[: number % len(turns)]:
            turn()
        if rank == 0:
            latest = ", ".join(f"{name} {values[-1]:.2f}" for name, values in sorted(seconds.items()))
            print(f"round {number + 1}: {latest}", flush=True)
    if peer:
        peer.communicate()
    if rank == 0:
        report(seconds, args)


def report(seconds, args):
    print(f"{args.gib:g} GiB on {args.ranks} rank(s); seconds in {args.rounds} rounds: median (range)")
    for name, values in sorted(seconds.items()):
        print(f"  {name:24} {statistics.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")
    for ours, theirs, most in TARGETS:
        if theirs in seconds:
            ratio = statistics.median(a / b for a, b in zip(seconds[ours], seconds[theirs], strict=True))
            print(
                f"{ours} / {theirs}: {ratio:.2f} (at most {most:g}: {'met' if ratio <= most else 'MISSED'})"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--torch-python", help="an interpreter that has PyTorch; without it, that side is left out"
    )
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 4, 8])
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="a folder on the disk to measure; default: the temporary folder")
    parser.add_argument("--scratch", help=argparse.SUPPRESS)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return torch_peer(*json.loads(args.peer))
    if args.scratch:
        return on_ranks(args)

    from libai.launch import launch

    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        return launch(__file__, [*sys.argv[1:], "--scratch", os.path.abspath(scratch)], args.ranks, __file__)


if __name__ == "__main__":
    sys.exit(main())
