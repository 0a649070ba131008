"""SIGKILL the real trainer at random moments, and count the kills after which it ends bit for bit the same.

    python benchmarks/checkpoint_kills.py [--kills 100]

The model is the tests' tiny GPT, with dropout and shuffling, saving after every update. Each run is killed
and resumed several times, then compared with an unbroken run: every row of metrics.json, and the checksums
of the final weights and moments. One kill in five falls in start-up, where the checkpoint is being loaded.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.checkpoint import kills

EAGER, BACKGROUND = "graph.enabled=False", "train.checkpointer.background=True"
SETTINGS = {
    "graph, 1 rank": (1, []),
    "eager, 2 ranks, background": (2, [EAGER, BACKGROUND]),
    "eager, 1 rank, consolidated": (1, [EAGER, "train.checkpointer.consolidated=True"]),
    "graph, 2 ranks": (2, []),
}
KILLS_PER_RUN = 5
UPDATES = 60


def finish(process, folder):
    if process.wait(900):
        sys.exit(f"The run in {folder} failed:\n{kills.output_of(folder)}")


def unbroken_run(folder, options, ranks):
    """Its outcome, the seconds until its first checkpoint, and the seconds for an update with its save."""
    started, process = time.monotonic(), kills.start(folder, options, ranks)
    kills.wait_for_saves(process, folder, 1)
    first = time.monotonic()
    kills.wait_for_saves(process, folder, 10)
    update = (time.monotonic() - first) / 10
    finish(process, folder)
    return kills.outcome(folder), first - started, update


def broken_run(folder, options, ranks, count, start_up, update, rng):
    """How many kills landed, and how many of those left a save or a deletion half done."""
    landed = cut_off = 0
    for _ in range(count):
        process = kills.start(folder, options, ranks)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0.3, 1) * start_up)
        else:
            kills.wait_for_saves(process, folder, rng.randint(1, 3))
            time.sleep(rng.uniform(0, 2 * update))
        if kills.kill(process):
            landed, cut_off = landed + 1, cut_off + kills.has_cut_off_save(folder)
        else:
            finish(process, folder)
    finish(kills.start(folder, options, ranks), folder)
    return landed, cut_off


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, references = random.Random(args.seed), {}
    total = exact = cut_off = 0
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, (ranks, options)) in enumerate(itertools.cycle(SETTINGS.items())):
            if total >= args.kills:
                break
            options = [*kills.SAVE_EVERY_UPDATE, f"train.train_iter={UPDATES}", *options]
            if name not in references:
                references[name] = unbroken_run(Path(scratch, f"unbroken{number}"), options, ranks)
            expected, *timing = references[name]
            folder, count = Path(scratch, f"broken{number}"), min(KILLS_PER_RUN, args.kills - total)
            landed, half_done = broken_run(folder, options, ranks, count, *timing, rng)
            same = kills.outcome(folder) == expected
            total, exact, cut_off = total + landed, exact + landed * same, cut_off + half_done
            print(f"{name}: {landed} kills, {'identical' if same else 'DIFFERENT'}", flush=True)
    print(
        f"{exact} of {total} kills resumed exactly; {cut_off} left a checkpoint half written or half deleted."
    )
    return int(exact < total)


if __name__ == "__main__":
    sys.exit(main())
