"""Three cases past the 2 GiB marks at which other stacks fail, with time and peak memory.

    python benchmarks/checkpoint_sizes.py [gpt] [parameter] [embedding] [--scale 0.01]

gpt        1.2B parameters take SGD steps through train.sh, are saved on 2 ranks and resumed on 1
parameter  one float32 parameter of 1.1e9 elements takes a step, and is saved and loaded
embedding  30,000,000 x 128 in bfloat16 is looked up at its last row, saved on 2 ranks and loaded on 1

At full size they need about 16 GiB of memory and 15 GiB of disk, one after the other.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import xxhash

from libai.launch import launch

ROOT = Path(__file__).resolve().parents[1]
GIB = 2**30
# Overrides cannot remove AdamW's keys, so the optimizer is replaced in a config.
SGD_CONFIG = """
import oneflow as flow
from configs.gpt_quickstart import corpus, dataloader, graph, model, optim, tokenization, train
from libai.config import LazyCall

optim = LazyCall(flow.optim.SGD)(params=optim.params, lr=0.01)
"""


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def measured(name, most_extra=None):
    """Prints the time, the largest peak of any rank, and the most that a rank grew by."""
    from libai.parallel.shards import wait_for_ops
    from libai.utils import distributed as dist

    dist.synchronize()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start, before = time.monotonic(), status_bytes("VmRSS")
    yield
    wait_for_ops()
    peak = status_bytes("VmHWM")
    peak, extra = np.max(dist.all_gather_py_object((peak, max(0, peak - before))), axis=0) / GIB
    if dist.is_main_process():
        ranks, seconds = dist.get_world_size(), time.monotonic() - start
        print(
            f"  {name} on {ranks}: {seconds:.1f} s, peak {peak:.2f} GiB a rank, {extra:.2f} extra", flush=True
        )
    assert most_extra is None or extra < most_extra, f"{name} took {extra:.2f} GiB beyond the model"


def own_memory(parameter):
    from libai.checkpoint.memory import local_shards

    return local_shards([("weight", parameter)])[0].array


def parameter_case(folder, scale):
    from libai.checkpoint import Checkpointer
    from libai.layers import Linear
    from libai.runtime import flow

    with measured("create"):
        model = Linear(32000, round(34375 * scale), bias=False)
    values, optimizer = own_memory(model.weight), flow.optim.SGD(model.parameters(), lr=0.25)
    ends = values[[0, -1]]
    with measured("step"):
        model(flow.ones(2, 32000, placement=model.weight.placement, sbp=model.weight.sbp)).sum().backward()
        optimizer.step()
    np.testing.assert_array_equal(values[[0, -1]], ends - np.float32(0.5))  # every gradient is 2
    checkpointer, digest = Checkpointer(model, folder, optimizer=optimizer), xxhash.xxh3_64_hexdigest(values)
    with measured("save", most_extra=1):
        checkpointer.save("a")
    values.fill(0)
    with measured("load", most_extra=1):
        checkpointer.load(folder / "a")
    assert xxhash.xxh3_64_hexdigest(values) == digest


def embedding_case(folder, scale):
    from libai.checkpoint import Checkpointer
    from libai.layers import VocabEmbedding
    from libai.runtime import flow
    from libai.utils import distributed as dist

    rows, saving = 2 * round(15_000_000 * scale), dist.get_world_size() == 2
    dist.setup_dist_util(dict(tensor_parallel_size=dist.get_world_size(), device_type="cpu"))
    with measured("create"):
        model = VocabEmbedding(rows, 128, dtype=flow.bfloat16, **({} if saving else dict(init_method=0.0)))

    def contents():
        with measured("look up the last row"), flow.no_grad():
            ids = flow.tensor([[rows - 1]], placement=model.weight.placement, sbp=flow.sbp.broadcast)
            last = model(ids).to(flow.float32).numpy().ravel()
        own = own_memory(model.weight)
        stored = dist.all_gather_py_object((own[-1].astype(np.uint32) << np.uint32(16)).view(np.float32))[-1]
        assert last.any() and np.array_equal(last, stored)
        halves = [xxhash.xxh3_64_hexdigest(half) for half in np.split(own, 1 if saving else 2)]
        return sum(dist.all_gather_py_object(halves), [])

    if saving:
        halves = contents()
        for form in "sharded", "consolidated":
            with measured(f"save, {form},", most_extra=1):
                Checkpointer(model, folder, consolidated=form == "consolidated").save(form, halves=halves)
        return
    for form in "sharded", "consolidated":
        own_memory(model.weight).fill(0)
        with measured(f"load, {form},", most_extra=1):
            extra = Checkpointer(model).load(folder / form)
        assert contents() == extra["halves"]


def train(name, config, ranks, options):
    """Runs train.sh, and prints its time and the peak of its processes' memory taken together."""
    command = ["bash", ROOT / "train.sh", ROOT / "tools/train_net.py", config, str(ranks), *options]
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            command, env=dict(os.environ, LIBAI_PYTHON=sys.executable), stdout=log, stderr=log
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(child.memory_info().rss for child in process.children(recursive=True)))
            time.sleep(0.1)
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(output)
    print(f"  {name} on {ranks}: {time.monotonic() - start:.0f} s, peak {peak / GIB:.2f} GiB for all ranks")
    for verb, figures in re.findall(r"(Saved|Loaded) checkpoint .* \((.*)\)", output):
        print(f"    {verb.lower()}: {figures}")


def gpt_case(folder, scale):
    (config := folder / "gpt_sgd.py").write_text(SGD_CONFIG)
    run = folder / "run"
    sizes = dict(hidden_size=1536, ffn_hidden_size=6144, num_attention_heads=16, vocab_size=50000)
    if scale < 1:
        sizes.update(hidden_size=64, ffn_hidden_size=256)
    sizes.update(hidden_layers=max(2, round(40 * scale)))
    options = [f"model.cfg.{key}={value}" for key, value in sizes.items()]
    options += [f"train.output_dir={run}", "train.train_iter=3", "train.checkpointer.period=2"]
    options += ["train.global_batch_size=2", "train.log_period=1", "train.warmup_ratio=0"]
    options += ["train.evaluation.enabled=False", "train.sample.enabled=False", "graph.enabled=False"]

    def losses():
        return [json.loads(row)["total_loss"] for row in (run / "metrics.json").read_text().splitlines()]

    train("3 steps", config, 2, [*options, "train.dist.tensor_parallel_size=2"])
    unbroken, tensors = losses(), json.loads((run / "model_final/manifest.json").read_text())["tensors"]
    shutil.rmtree(run / "model_final")
    (run / "last_checkpoint").write_text("model_0000001")
    train("resume for the third", config, 1, ["--resume", *options])
    count = sum(int(np.prod(entry["shape"])) for key, entry in tensors.items() if key.startswith("model/"))
    print(f"  {count:,} parameters; losses {unbroken}, and after resuming {losses()[2:]}")
    assert "Training from iteration 2 " in (run / "log.txt").read_text()
    np.testing.assert_allclose(losses(), unbroken, rtol=1e-4)


def main():
    cases = dict(gpt=(gpt_case, []), parameter=(parameter_case, [1]), embedding=(embedding_case, [2, 1]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all three")
    parser.add_argument("--scale", type=float, default=1, help="below 1, a smaller trial")
    parser.add_argument("--dir", help="a folder on the disk to use; default: the temporary folder")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no case is named {unknown.pop()}")
    for name in args.cases or cases:
        case, launches = cases[name]
        if args.scratch:  # this is one of the ranks
            return case(args.scratch, args.scale)
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
            if not launches:
                case(Path(scratch), args.scale)
            for ranks in launches:
                if code := launch(
                    __file__, [name, f"--scale={args.scale}", f"--scratch={scratch}"], ranks, __file__
                ):
                    return code


if __name__ == "__main__":
    sys.exit(main())
