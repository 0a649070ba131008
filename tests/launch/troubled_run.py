"""The default trainer with a user's hook, which brings trouble once at each `ITERATION:RANK:KIND` in TROUBLE."""

import ctypes
import os
import signal
import time
from pathlib import Path

from libai import parallel
from libai.engine import DefaultTrainer
from libai.engine.main import main
from libai.engine.trainer import HookBase

KINDS = dict(
    kill=lambda: os.kill(os.getpid(), signal.SIGKILL),
    crash=lambda: ctypes.string_at(0),
    stall=lambda: time.sleep(3600),
    mistake=lambda: 1 / 0,
    lose_host=lambda: (os.kill(os.getppid(), signal.SIGKILL), time.sleep(3600)),
    wait=lambda: (print("waiting", flush=True), time.sleep(15)),
)


class Trouble(HookBase):
    def before_train(self):
        parallel.synchronize()  # or trouble at iteration 0 could come before rank 0 has logged the start

    def before_step(self):
        for plan in os.environ.get("TROUBLE", "").split():
            iteration, rank, kind = plan.split(":")
            had = Path(f"{self.trainer.cfg.train.output_dir}.{plan}")
            if (int(iteration), rank) == (self.trainer.iter, os.environ["RANK"]) and not had.exists():
                had.touch()
                KINDS[kind]()


class Trainer(DefaultTrainer):
    def build_hooks(self):
        return [*super().build_hooks(), Trouble()]


main(trainer_class=Trainer)
