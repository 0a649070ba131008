"""DualPipeV without the trainer: python -m libai.launch --nproc 4 projects/dualpipev/train_batch.py"""

import argparse

import numpy as np

from libai.runtime import flow
from libai.utils import distributed as dist
from projects.dualpipev.modeling import LargestFeature, build_model

BATCH, MICRO_BATCH, LAYERS, STEPS = 80, 2, 8, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--positions", type=int, default=4)
    args = parser.parse_args()

    flow.manual_seed(0)
    model = build_model(
        args.width, LAYERS, num_stages=dist.get_world_size(), use_dualpipev=True, micro_batch_size=MICRO_BATCH
    )
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    scheduler = flow.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[2, 4], gamma=0.5)
    data = LargestFeature(BATCH, args.positions, args.width)
    inputs, labels = (
        flow.from_numpy(np.stack(part)) for part in zip(*map(data.row, range(BATCH)), strict=True)
    )
    for step in range(STEPS):
        loss = model.train_batch([inputs, labels], optimizer, scheduler)
        if dist.is_main_process():
            print(f"step {step}: loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
