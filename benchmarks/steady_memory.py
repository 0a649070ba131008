"""Resident memory over 5,000 updates of a small GPT with dropout, and that of attention as the length grows."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import print_header, print_row, run, sizes
from benchmarks.turns import resident_mib

LENGTHS = 256, 512, 1024, 2048, 4096


def train(mode: str, updates: str) -> None:
    from benchmarks.measured_rank import Unsaved
    from libai.config import LazyConfig
    from libai.engine import hooks

    def report(trainer: Unsaved) -> None:
        if (trainer.iter + 1) % (int(updates) // 5) == 0:
            print(resident_mib("RssAnon"))  # without the libraries' pages, which the system may drop

    with tempfile.TemporaryDirectory() as folder:
        options = [sizes(1, 32, 2, 16, 64), "train.global_batch_size=4", f"train.train_iter={updates}"]
        options += [f"model.cfg.{part}_dropout_prob=0.1" for part in ("attention", "output")]
        options += [f"train.output_dir={folder}", f"graph.enabled={mode == 'graph'}"]
        trainer = Unsaved(
            LazyConfig.apply_overrides(LazyConfig.load(Path(__file__).with_name("gpt.py")), options)
        )
        trainer.register_hooks([hooks.CallbackHook(after_step=report)])
        trainer.train()


def attend(length: str) -> None:
    from libai import kernels
    from libai.parallel import shards
    from libai.runtime import flow

    for positions in 2, int(length):  # the first pass loads the code
        before = resident_mib("VmRSS")
        packed = flow.ones(2, positions, 12, 3 * 64, requires_grad=True)
        kernels.attention(packed, causal=True).sum().backward()
        shards.wait_for_ops()
    print(resident_mib("VmHWM") - before)


def in_own_process(function: str, *arguments: object) -> list[float]:
    code = f"import sys, benchmarks.steady_memory as m; m.{function}(*sys.argv[1:])"
    return [float(line) for line in run([sys.executable, "-c", code, *arguments], cores=1).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=5000)
    updates = parser.parse_args().updates
    print_header("Length", *map(str, LENGTHS))
    print_row("Attention, MiB", *(f"{in_own_process('attend', length)[0]:.0f}" for length in LENGTHS))
    print()
    print_header("MiB after update", *(f"{updates // 5 * fifth:,}" for fifth in range(1, 6)))
    for mode in "graph", "eager":
        print_row(mode, *(f"{mib:.1f}" for mib in in_own_process("train", mode, updates)))


if __name__ == "__main__":
    main()
