"""State in deques, sets and dicts with defaults, as PyTorch users keep it in hooks, optimizers and models."""

from collections import Counter, defaultdict, deque

import pytest

from libai.config import LazyCall
from libai.engine import DefaultTrainer, hooks
from libai.errors import CheckpointError
from libai.runtime import flow
from tests.engine.test_trainer import Regression, regression

NAMES = "recent", "seen", "counts", "lists"


class Notes:
    """Each collection depends on all calls of `note` so far, and needs its own type for the next."""

    def start(self):
        self.recent, self.seen, self.counts, self.lists = deque([0], 3), set(), Counter(), defaultdict(list)

    def note(self):
        self.recent.append(number := sum(self.recent) + 1)
        self.seen.add(number)
        self.counts[str(number)] += 1
        self.lists[number].append(len(self.seen))

    def notes(self):
        return {name: getattr(self, name) for name in NAMES}


class NotingHook(hooks.HookBase, Notes):
    before_step, state_dict = Notes.note, Notes.notes

    def __init__(self):
        self.start()

    def load_state_dict(self, state):
        vars(self).update(state)


class NotingOptimizer(flow.optim.SGD, Notes):
    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.start()

    def step(self):
        self.note()
        super().step()


class NotingModel(Regression, Notes):
    def __init__(self):
        super().__init__()
        self.start()

    def forward(self, x, labels):
        self.note()
        return super().forward(x, labels)


def trainer_in(folder, *options):
    cfg = regression(folder, "graph.enabled=False", "train.num_accumulation_steps=1", *options)
    cfg.model, cfg.optim = LazyCall(NotingModel)(), LazyCall(NotingOptimizer)(params=cfg.optim.params)
    return DefaultTrainer(cfg)


def test_collections_survive_a_resume(tmp_path):
    for options in ["train.train_iter=2"], ["+train.resume=True"]:
        trainer = trainer_in(tmp_path, *options)
        trainer.register_hooks([hook := NotingHook()])
        trainer.train()
    assert trainer.start_iter == 2
    unbroken = NotingHook()
    for _ in range(4):
        unbroken.note()
    for owner in hook, trainer.optimizer, trainer.model:
        assert owner.notes() == unbroken.notes(), type(owner)


@pytest.mark.parametrize("owner", ["hook", "optimizer"])
def test_state_that_cannot_be_saved_stops_the_run_at_once(tmp_path, owner):
    trainer = trainer_in(tmp_path)
    trainer.register_hooks([hook := NotingHook()])
    (hook.lists if owner == "hook" else trainer.optimizer.state)["bad"] = object()
    with pytest.raises(CheckpointError, match="bad is a object"):
        trainer.train()
    assert trainer.iter == 0


def test_a_hook_may_have_no_state_yet_after_the_first_update(tmp_path):
    class Late(hooks.HookBase):
        def before_step(self):
            if self.trainer.iter:
                self.last = self.trainer.iter

        def state_dict(self):
            return {"last": self.last}

    trainer = trainer_in(tmp_path)
    trainer.register_hooks([Late()])
    trainer.train()
    assert (tmp_path / "model_final").is_dir()
