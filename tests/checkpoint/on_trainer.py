"""Runs the real trainer once for each leg in a JSON file, so that many share one start-up."""

import contextlib
import json
import os
import resource
import sys
from pathlib import Path

from libai.config import LazyConfig, default_argument_parser
from libai.engine import DefaultTrainer, default_setup
from libai.engine.trainer import HookBase
from libai.utils import distributed as dist


class Stop(Exception):
    pass


class Script(HookBase):
    """Counts the updates that it has seen, as state of its own, and makes the leg's trouble."""

    def __init__(self, leg):
        self.leg, self.seen = leg, leg.get("seen", 0)

    def before_step(self):
        assert self.seen == self.trainer.iter
        self.seen += 1
        if self.trainer.iter == self.leg.get("stop_at"):
            raise Stop
        if dist.get_rank() == self.leg.get("no_room_on"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        if self.trainer.iter == self.leg.get("read_only_at"):
            os.chmod(self.leg["folder"], 0o555)
            dist.synchronize()
            if os.getuid() == 0:  # whom permissions do not bind
                os.setuid(65534)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


trainers = []  # OneFlow can abort if a graph is dropped while other ranks still use theirs
for leg in json.loads(Path(sys.argv[1]).read_text()):

    class Trainer(DefaultTrainer):
        scores = leg.get("scores")

        @classmethod
        def test(cls, *args):
            return {"score": cls.scores.pop(0)}

    words = ["--config-file", leg["config"], f"train.output_dir={leg['folder']}", *leg["options"]]
    args = default_argument_parser().parse_args(words)
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    default_setup(cfg, args)
    trainers.append(trainer := Trainer(cfg))
    trainer.register_hooks([Script(leg)])
    with contextlib.suppress(Stop):
        trainer.train()
