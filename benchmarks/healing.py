"""SIGKILL random ranks at random moments, and count the kills that the launcher recovers from bit for bit.

    python -m benchmarks.healing [--kills 1000] [--jobs 3]

The model is the tests' tiny GPT, with dropout, saving after every update. Each run loses several ranks, and is then
compared with an unbroken run: every row of metrics.json, and the checksums of the final weights and moments.
One kill in five falls in start-up. The folder of a run that fails or differs is kept.
"""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.checkpoint_kills import UPDATES, unbroken_run
from tests.checkpoint import kills
from tests.parallel.layouts import option_for, ranks_of

# The layouts, each with its share of the runs. Those that take longest to start again get the smallest.
LAYOUTS = {
    "eager": 6,
    "eager dp2 zero3 train.checkpointer.background=True": 4,
    "eager pp2 acc4 dualpipev": 4,
    "eager tp2 sp": 4,
    "graph dp2": 1,
    "eager dp2 pp2 acc2 zero1": 1,
}
KILLS_PER_RUN = 20


def options_of(layout):
    return [*kills.SAVE_EVERY_UPDATE, f"train.train_iter={UPDATES}", *map(option_for, layout.split())]


def restarts(folder):
    return kills.output_of(folder).count("Starting the ranks again")


def kill_a_rank(process, rng):
    """False if no rank is there just now."""
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        rank = rng.choice(psutil.Process(process.pid).children())
        if rank.status() != psutil.STATUS_ZOMBIE:
            rank.kill()
            return True
    return False


def healed_run(folder, layout, count, reference, rng):
    """Returns the number of kills, and whether the run ended as the unbroken one, after one restart for each."""
    expected, start_up, update = reference
    process = kills.start(folder, options_of(layout), ranks_of(layout), restarts=count)
    landed = 0
    while landed < count and process.poll() is None:
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0.1, 1) * start_up)
        else:
            kills.wait_for_saves(process, folder, rng.randint(1, 2))
            time.sleep(rng.uniform(0, 2 * update))
        landed += kill_a_rank(process, rng)
        while restarts(folder) < landed and process.poll() is None:
            time.sleep(0.05)
    return landed, process.wait(900) == 0 and restarts(folder) == landed and kills.outcome(folder) == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=3, help="runs at a time")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="healing"))
    turns = [layout for turn in range(max(LAYOUTS.values())) for layout in LAYOUTS if turn < LAYOUTS[layout]]
    per_run = min(KILLS_PER_RUN, -(-args.kills // len(LAYOUTS)))
    total, exact = Counter(), Counter()

    def unbroken(layout):
        return unbroken_run(scratch / layout, options_of(layout), ranks_of(layout))

    def healed(number, count):
        layout, folder = turns[number % len(turns)], scratch / f"run{number}"
        rng = random.Random(f"{args.seed} {number}")
        landed, same = healed_run(folder, layout, count, references[layout], rng)
        print(
            f"{layout}: {landed} kills, {'identical' if same else f'NOT RECOVERED, see {folder}'}", flush=True
        )
        if same:
            shutil.rmtree(folder)
        return layout, landed, same

    with ThreadPoolExecutor(args.jobs) as pool:
        references, runs = dict(zip(LAYOUTS, pool.map(unbroken, LAYOUTS), strict=True)), 0
        while (left := args.kills - total.total()) > 0:  # a run may end before it has had all its kills
            counts = [min(per_run, left - done) for done in range(0, left, per_run)]
            for layout, landed, same in pool.map(healed, range(runs, runs + len(counts)), counts):
                total[layout] += landed
                exact[layout] += landed * same
            runs += len(counts)
    for layout in total:
        print(f"{layout}: {exact[layout]} of {total[layout]}")
    print(f"{exact.total()} of {total.total()} kills were recovered exactly.")
    if exact == total:
        shutil.rmtree(scratch)
    return int(exact != total)


if __name__ == "__main__":
    sys.exit(main())
