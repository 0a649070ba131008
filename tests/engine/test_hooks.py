import fcntl
import json
import logging
import os
import struct
import sys
import termios

import pytest

from libai.checkpoint import Checkpointer
from libai.engine import hooks
from libai.errors import ConfigError
from libai.runtime import flow, nn
from libai.scheduler import WarmupStepLR
from libai.utils.events import CommonMetricPrinter, EventStorage, JSONWriter
from libai.utils.logger import setup_logger
from tests.logs import logged


class Loop:
    """The trainer's side of the hook contract. Iteration i has loss 100 - i and leaves the weight at i."""

    def __init__(self, max_iter, start_iter=0, fail_at=None):
        self.max_iter, self.start_iter, self.fail_at = max_iter, start_iter, fail_at
        self.model = nn.Linear(1, 1)
        self.optimizer = flow.optim.SGD(self.model.parameters(), lr=1.0)
        self.lr_scheduler = WarmupStepLR(self.optimizer, max_iter, 0.0, 0, step_size=1, gamma=0.5)

    def run(self, *hook_list):
        for hook in hook_list:
            hook.trainer = self
        call = lambda name: [getattr(hook, name)() for hook in hook_list]
        with EventStorage(self.start_iter) as self.storage:
            try:
                call("before_train")
                for iteration in range(self.start_iter, self.max_iter):
                    self.iter = self.storage.iter = iteration
                    call("before_step")
                    if self.iter == self.fail_at:
                        raise ZeroDivisionError
                    nn.init.constant_(self.model.weight, float(self.iter))
                    self.storage.put_scalars(total_loss=100 - self.iter, lm_loss=100 - self.iter)
                    call("after_step")
                self.iter = self.storage.iter = self.max_iter
            finally:
                call("after_train")


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]


def saved_iteration(path):
    model = nn.Linear(1, 1)
    Checkpointer(model).load(str(path))
    return model.weight.item()


def scripted(*scores):
    scores = iter(scores)
    return lambda: {"Acc@1": next(scores)}


def test_each_row_has_its_own_loss_rate_and_time(tmp_path):
    late = hooks.CallbackHook(after_step=lambda trainer: trainer.storage.put_scalar("mine", trainer.iter))
    writers = [CommonMetricPrinter(2, 5), JSONWriter(tmp_path / "metrics.json", 1)]
    with logged() as lines:
        Loop(5).run(hooks.IterationTimer(), hooks.LRScheduler(), hooks.PeriodicWriter(writers, 1), late)
    found = [(row["iteration"], row["total_loss"], row["lr"], row["mine"]) for row in rows(tmp_path)]
    assert found == [(i, 100 - i, 0.5**i, i) for i in range(5)]
    assert all(row["time"] > 0 for row in rows(tmp_path))
    assert sum("iteration: " in line for line in lines) == 5
    assert any("speed: 2 iterations" in line for line in lines)


def test_every_evaluation_is_in_its_own_row_and_spares_the_training_loss(tmp_path):
    loop = Loop(8)
    evaluation = hooks.EvalHook(3, lambda: {"lm_loss": loop.iter, "b": {"Acc@1": 50}})
    loop.run(evaluation, hooks.PeriodicWriter([JSONWriter(tmp_path / "metrics.json", 1)], 5))
    found = [(r["iteration"], r["lm_loss"], r.get("eval/lm_loss"), r.get("b/Acc@1")) for r in rows(tmp_path)]
    assert found == [(2, 98, 2, 50), (4, 96, None, None), (5, 95, 5, 50), (7, 93, 7, 50)]


@pytest.mark.parametrize("period, expected", [(2, [1, 3]), (3, [2, 3]), (0, [3]), (-1, [3]), (9, [3])])
def test_periods(period, expected):
    loop, seen = Loop(4), []
    loop.run(hooks.EvalHook(period, lambda: seen.append(loop.iter)))
    assert seen == expected


def test_a_failed_run_is_neither_evaluated_nor_saved(tmp_path):
    loop, seen = Loop(4, fail_at=3), []
    with pytest.raises(ZeroDivisionError):
        loop.run(
            hooks.EvalHook(0, lambda: seen.append("evaluated")),
            hooks.PeriodicCheckpointer(Checkpointer(loop.model, str(tmp_path)), -1),
            hooks.CallbackHook(after_train=lambda trainer: seen.append("after_train")),
        )
    assert seen == ["after_train"] and not list(tmp_path.glob("model_*"))


def test_periodic_checkpoints(tmp_path):
    loop = Loop(7)
    loop.run(hooks.PeriodicCheckpointer(Checkpointer(loop.model, str(tmp_path)), 2, max_to_keep=2))
    found = {path.name: saved_iteration(path) for path in tmp_path.glob("model_*")}
    assert found == {"model_0000003": 3, "model_0000005": 5, "model_final": 6}


@pytest.mark.parametrize("mode, expected", [("max", 1), ("min", 3)])
def test_the_best_model_survives_a_restart_and_nan(tmp_path, mode, expected):
    state = None
    for loop, scores in (Loop(3), [float("nan"), 0.9, 0.7]), (Loop(6, 3), [0.5, float("nan"), 0.9]):
        best = hooks.BestCheckpointer(1, Checkpointer(loop.model, str(tmp_path)), "Acc@1", mode)
        if state:
            best.load_state_dict(json.loads(state))
        loop.run(hooks.EvalHook(1, scripted(*scores)), best)
        state = json.dumps(best.state_dict(), allow_nan=False)
    assert saved_iteration(tmp_path / "model_best") == expected


def test_the_best_is_judged_by_the_evaluation_not_by_the_training_scalar_of_that_name(tmp_path):
    loop = Loop(3)
    best = hooks.BestCheckpointer(1, Checkpointer(loop.model, str(tmp_path)), "lm_loss", "min")
    best.load_state_dict({"metric": "other", "mode": "min", "best": -1.0, "iter": 0})
    loop.run(hooks.EvalHook(1, lambda: {"lm_loss": abs(loop.iter - 1)}), best)
    assert saved_iteration(tmp_path / "model_best") == 1


@pytest.mark.parametrize("metric", ["Acc@1", "lm_loss"])
def test_a_missing_metric_gives_one_warning_with_the_real_names(tmp_path, metric):
    loop = Loop(3)
    best = hooks.BestCheckpointer(1, Checkpointer(loop.model, str(tmp_path)), metric)
    with logged(logging.WARNING) as warnings:
        loop.run(hooks.EvalHook(1, lambda: {"wiki": {"PPL": 3.0}}), best)
    assert len(warnings) == 1 and metric in warnings[0] and "wiki/PPL" in warnings[0]
    assert not (tmp_path / "model_best").exists()


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="'a/b' is 'good'"):
        Loop(1).run(hooks.EvalHook(1, lambda: {"a": {"b": "good"}}))
    with pytest.raises(ConfigError, match="must return a dict"):
        Loop(1).run(hooks.EvalHook(1, lambda: 0.5))
    with pytest.raises(ConfigError, match="eval_mode"):
        hooks.BestCheckpointer(1, None, "Acc@1", "highest")


def test_a_plateau_scheduler_follows_the_loss():
    loop = Loop(4)
    loop.lr_scheduler = flow.optim.lr_scheduler.ReduceLROnPlateau(loop.optimizer, "max", 0.5, patience=0)
    loop.run(hooks.LRScheduler())
    assert [rate for rate, _ in loop.storage.history("lr").values()] == [1, 1, 0.5, 0.25]


def test_the_bar_is_for_terminals_and_steps_aside_for_log_lines(capsys, monkeypatch):
    Loop(3).run(hooks.ProgressBar(3))
    assert capsys.readouterr() == ("", "")

    screen, device = os.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(device, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        patch.setattr(sys, "stderr", terminal)
        logger = setup_logger(name="beside_bar", color=False)
        Loop(3, 1).run(hooks.ProgressBar(3), hooks.CallbackHook(after_step=lambda _: logger.info("line")))
        print("END", flush=True)
        shown = b""
        while b"END" not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)
    assert b"3/3" in shown and b"loss=98" in shown
    visible = [line.rsplit(b"\r", 1)[-1] for line in shown.split(b"\r\n")[:2]]
    assert all(line.startswith(b"[") and line.endswith(b"beside_bar]: line") for line in visible)
