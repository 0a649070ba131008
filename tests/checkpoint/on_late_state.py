"""On 2 ranks: after the first update, a hook's state fails on rank 0 only, and the next hook's is an exchange."""

import sys
from pathlib import Path

from libai import parallel
from libai.engine import DefaultTrainer, default_setup, hooks
from tests.engine.test_trainer import regression


class Late(hooks.HookBase):
    def state_dict(self):
        return {"last": range(self.trainer.iter)[-1]} if parallel.is_main_process() else {}


class Exchanging(hooks.HookBase):
    def state_dict(self):
        assert (ranks := parallel.all_gather_py_object(parallel.get_rank())) == [0, 1]
        return {"ranks": ranks}


cfg = regression(Path(sys.argv[1]), "graph.enabled=False")
default_setup(cfg)
trainer = DefaultTrainer(cfg)
trainer.register_hooks([Late(), Exchanging()])
trainer.train()
