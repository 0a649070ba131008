"""Trainers and weights that `train.bitwise` does not cover, on one rank in this process."""

import pytest

from libai.config import LazyCall
from libai.engine import DefaultTrainer
from libai.engine.trainer import EagerTrainer
from libai.errors import ConfigError, ModelError
from libai.runtime import flow, nn
from tests.engine.test_trainer import Regression, regression

KEYED = "train.bitwise=True", "train.train_micro_batch_size=2", "graph.required=False"


class Wrapping(DefaultTrainer):
    def run_step(self):
        super().run_step()


class OwnStep(DefaultTrainer):
    def run_step(self):
        self.model(**self.get_batch(next(iter(self.train_loader)), "cpu"))["loss"].backward()
        self.optimizer.step()


class OwnUpdater(DefaultTrainer):
    def __init__(self, cfg):
        super().__init__(cfg)
        self._trainer = EagerTrainer(self.model, self.train_loader, self.optimizer, 1)


@pytest.mark.parametrize("trainer_class", [OwnStep, OwnUpdater])
def test_a_trainer_that_replaces_the_step_is_refused_before_it_saves(trainer_class, tmp_path):
    with pytest.raises(ConfigError, match="train.bitwise does not cover a trainer"):
        trainer_class(regression(tmp_path, *KEYED, "train.checkpointer.period=1")).train()
    assert not list(tmp_path.glob("model_*"))


def test_a_trainer_may_wrap_the_step(tmp_path):
    Wrapping(regression(tmp_path, *KEYED)).train()
    assert (tmp_path / "model_final").is_dir()


class WithDouble(Regression):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(flow.ones(1, dtype=flow.float64))

    def forward(self, x, labels):
        return {"loss": super().forward(x, labels)["loss"] * self.gain.float().sum()}


def test_a_weight_that_is_not_float32_is_refused(tmp_path):
    cfg = regression(tmp_path, *KEYED)
    cfg.model = LazyCall(WithDouble)()
    with pytest.raises(ModelError, match="only float32 weights, but gain is oneflow.float64"):
        DefaultTrainer(cfg).train()
