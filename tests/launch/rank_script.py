"""The ranks of the launcher's tests: an all-reduce, the named case on the last rank, another all-reduce."""

import argparse
import ctypes
import json
import os
import signal
import sys
import time

import oneflow as flow

from libai.errors import DataError, Terminated
from libai.utils import failure, progress

RANK, WORLD = flow.env.get_rank(), flow.env.get_world_size()


def say(text):
    os.write(1, f"{text}\n".encode())  # one write, so that ranks' lines do not mix


def total(value):
    world = flow.placement("cpu", list(range(WORLD)))
    parts = (
        flow.tensor(value, dtype=flow.float32)
        .reshape(-1)
        .to_global(world, flow.sbp.partial_sum, check_meta=False)
    )
    return parts.to_global(sbp=flow.sbp.broadcast).to_local().sum().item()


class Rows(flow.utils.data.Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(index)


def bad_row(index):
    raise DataError(f"row {index} is empty.\nRemove it.")


def stubborn_row(index):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    say("ready")
    time.sleep(600)


def load(read):
    next(iter(flow.utils.data.DataLoader(Rows(read), num_workers=1)))


def describe():
    facts = {"env": dict(os.environ), "cpus": sorted(os.sched_getaffinity(0)), "argv": sys.argv}
    facts |= {"path": sys.path, "name": __name__, "terminal": [sys.stdout.isatty(), sys.stderr.isatty()]}
    with open(f"rank{RANK}.json", "w") as file:
        json.dump(facts, file)
    os.write(2, f"native line {RANK}\n".encode())


def loop():
    """Like the trainer: all ranks learn of a SIGTERM at the next step, save, meet, and stop."""
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    say("ready")
    while not total(len(asked)):
        time.sleep(0.05)
    time.sleep(float(os.environ.get("SAVE_SECONDS", 0)))
    say(f"saved {RANK}")
    total(0)
    raise Terminated("Stopped at update 7.")


def slow_end():
    total(0)
    if RANK == 0:
        time.sleep(5)
        say("rank 0 is through")
    sys.exit(0)


def stall(on_rank_0):
    progress.note("updated")
    say("ready")
    if RANK == 0:
        on_rank_0()
    total(0)


def slow_then_astray():
    """Rank 0 first keeps the others waiting, and then makes a collective call that they do not make."""
    while not os.path.exists("go on"):
        time.sleep(0.05)
    progress.note("worked")
    flow.comm.recv(1)


ON_ALL_RANKS = {
    "stall": lambda: stall(slow_then_astray),
    "other_sizes": lambda: total([1.0] * (1 + 4 * RANK)),
    "sleep": lambda: stall(lambda: time.sleep(600)),
    "describe": describe,
    "loop": loop,
    "slow_end": slow_end,
    "stubborn_worker": lambda: load(stubborn_row),
    "bad_row": lambda: load(bad_row),
    "bad_flag": lambda: argparse.ArgumentParser().parse_args(["--resum"]),
}
ON_LAST_RANK = {
    "exception": lambda: 1 / 0,
    "too_large": lambda: flow.ones(1 << 46).sum().item(),
    "exit_3": lambda: sys.exit(3),
    "exit_0": lambda: sys.exit(0),
    "vanish": lambda: os._exit(0),
    "abort": lambda: ctypes.CDLL(None).abort(),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}

if __name__ == "__main__":
    failure.install()
    say(f"rank {RANK} has sum {total(RANK + 1):g}")
    case = sys.argv[1]
    if case in ON_ALL_RANKS:
        ON_ALL_RANKS[case]()
    elif RANK == WORLD - 1:
        ON_LAST_RANK[case]()
    total(0)
