"""State in deques, sets and dicts with defaults, as PyTorch users keep it in hooks, optimizers and models."""

from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import pytest

from libai.checkpoint import Checkpointer, tree
from libai.checkpoint.model_attributes import ModelAttributes
from libai.config import LazyCall
from libai.engine import DefaultTrainer, hooks
from libai.errors import CheckpointError
from libai.runtime import flow, nn
from tests.engine.test_trainer import Regression, regression
from tests.ranks import run_ranks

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


@pytest.mark.parametrize("summary", [lambda x: x[-1], max, lambda x: sum(x) / len(x)])
def test_a_hook_may_have_no_state_yet_after_the_first_update(tmp_path, summary):
    class Late(hooks.HookBase):
        def state_dict(self):
            return {"summary": summary(range(self.trainer.iter))}

    trainer = trainer_in(tmp_path)
    trainer.register_hooks([Late()])
    trainer.train()
    assert (tmp_path / "model_final").is_dir()


def test_a_hook_may_have_no_state_yet_on_one_rank_only(tmp_path):
    run_ranks(2, Path(__file__).with_name("on_late_state.py"), tmp_path, timeout=120)
    assert (tmp_path / "model_final").is_dir()


@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_checkpointer_with_its_own_save_decides_what_it_can_hold(tmp_path, is_subclass):
    saved = []

    class Own(Checkpointer if is_subclass else object):
        poll = wait = lambda self: None
        save = lambda self, name, **extra: saved.append(name)

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            own = Own(self.model, optimizer=self.optimizer) if is_subclass else Own()
            return [hooks.PeriodicCheckpointer(own, 0)]

    trainer = Trainer(regression(tmp_path, "graph.enabled=False"))
    trainer.optimizer.state["own"] = object()
    trainer.train()
    assert saved == ["model_final"]


def test_a_models_collections_keep_their_types_and_their_other_holders():
    class Model(nn.Module, Notes):
        def __init__(self):
            super().__init__()
            self.start()
            self.nested, self.late, self.ordered = {"a": Counter()}, None, None
            self.own_defaults = defaultdict(lambda: defaultdict(lambda: 1))

        def forward(self, key):
            self.note()
            self.late, self.ordered = self.late or defaultdict(list), self.ordered or OrderedDict(a=1)
            self.late[key].append(1)
            self.nested["a"][key] += 1
            self.own_defaults["a"][key] += 1
            self.ordered.move_to_end("a")

    unbroken, resumed = Model(), Model()
    attributes, held = ModelAttributes(unbroken), resumed.notes()
    unbroken("first")
    ModelAttributes(resumed).load_state_dict(tree.decode(tree.encode(attributes.state_dict(), "", {}), None))
    for model in unbroken, resumed:
        model("second")
    assert (held, resumed.nested, resumed.late) == (unbroken.notes(), unbroken.nested, unbroken.late)
