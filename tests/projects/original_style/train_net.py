"""A script in the original LiBai's manner, with its own seeding, trainer, hook and evaluator."""

import random
from collections import OrderedDict

import numpy as np
import oneflow as flow

from libai.config import LazyConfig, default_argument_parser, try_get_key
from libai.engine import DefaultTrainer, default_setup
from libai.engine.trainer import HookBase
from libai.evaluation.evaluator import DatasetEvaluator
from libai.utils import distributed as dist
from libai.utils.checkpoint import Checkpointer
from libai.utils.events import get_event_storage


class Hits(DatasetEvaluator):
    def reset(self):
        self._rows = []

    def process(self, inputs, outputs):
        scores = outputs["prediction_scores"]
        right = scores.argmax(dim=-1) == inputs["labels"]
        self._rows += zip(right.sum(dim=1).tolist(), scores[:, 0, 0].tolist(), strict=True)

    def evaluate(self):
        if not dist.is_main_process():
            return {}
        hits, first = np.sum(self._rows, axis=0)
        return OrderedDict(rows=len(self._rows), hits=hits, scores={"first": first})


class Gain(HookBase):
    def after_step(self):
        gain = dist.tton(self.trainer.model.head.gain)
        if dist.is_main_process():
            get_event_storage().put_scalar("gain", float(gain.sum()), smoothing_hint=False)


class Trainer(DefaultTrainer):
    def build_hooks(self):
        hooks = super().build_hooks()
        hooks.insert(0, Gain())
        return hooks

    @classmethod
    def get_batch(cls, data, input_placement_device="cuda", mixup_func=None):
        batch = {}
        for key, value in data.get_fields().items():
            value.to_global(device_type=input_placement_device)
            batch[key] = value.tensor
        return batch

    @classmethod
    def build_evaluator(cls, cfg):
        return Hits()

    def run_step(self):
        self._trainer.iter = self.iter
        self._trainer.run_step(self.get_batch, self.cfg.train.input_placement_device)


def main(args):
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    default_setup(cfg, args)
    seed = cfg.train.seed + flow.env.get_rank()
    flow.manual_seed(seed)
    flow.cuda.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if not args.eval_only:
        return Trainer(cfg).train()
    model = Trainer.build_model(cfg)
    Checkpointer(model, save_dir=cfg.train.output_dir).resume_or_load(
        cfg.train.load_weight, resume=args.resume
    )
    if try_get_key(cfg, "graph.enabled", default=False):
        model = Trainer.build_graph(cfg, model, is_train=False)
    return Trainer.test(cfg, Trainer.build_test_loader(cfg, None), model)


if __name__ == "__main__":
    main(default_argument_parser().parse_args())
