"""A script whose trainer takes the step itself, since the model needs more than the batch."""

import time

from libai.config import LazyConfig, default_argument_parser
from libai.engine import DefaultTrainer, default_setup
from libai.engine.trainer import EagerTrainer


class MomentumStep(EagerTrainer):
    def run_step(self, get_batch, input_placement_device="cuda"):
        start = time.perf_counter()
        data = get_batch(next(self._data_loader_iter), input_placement_device)
        data_time = time.perf_counter() - start
        loss_dict = self.model(**data, momentum=1 - 0.5 / (self.iter + 1))
        (sum(loss_dict.values()) / self.grad_acc_steps).backward()
        self.write_metrics(loss_dict, data_time)
        if (self.iter + 1) % self.grad_acc_steps == 0:
            self.optimizer.clip_grad()
            self.optimizer.step()
            self.optimizer.zero_grad()


class Trainer(DefaultTrainer):
    def __init__(self, cfg):
        super().__init__(cfg)
        steps = cfg.train.num_accumulation_steps
        self._trainer = MomentumStep(self.model, self.train_loader, self.optimizer, steps)


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    default_setup(cfg, args)
    Trainer(cfg).train()
