"""A rank's script: time several settings of the trainer, one update of each in turn, as JSON on the last line.

alternating_rank.py CONFIG FOLDER ROUNDS '{"name": [override, ...], ...}'

A shared machine's speed drifts by more than schedules differ, so only neighbouring updates can be compared.
"""

import json
import sys
import time

from libai.config import LazyConfig
from libai.engine import DefaultTrainer
from libai.parallel import shards
from libai.utils import distributed as dist
from libai.utils.events import EventStorage


def main(config: str, folder: str, rounds: str, settings: str) -> None:
    trainers = {}
    for number, (name, options) in enumerate(json.loads(settings).items()):
        cfg = LazyConfig.load(config)
        cfg = LazyConfig.apply_overrides(cfg, [f"train.output_dir={folder}/{number}", *options])
        trainers[name] = DefaultTrainer(cfg), dist.get_dist_util()
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    with EventStorage():
        for _ in range(int(rounds)):
            for name, (trainer, mesh) in trainers.items():
                dist.set_mesh(mesh)
                dist.synchronize()
                start = time.perf_counter()
                trainer.run_step()
                shards.wait_for_ops()
                dist.synchronize()
                seconds[name].append(time.perf_counter() - start)
    if dist.is_main_process():
        print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
