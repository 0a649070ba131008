"""The default trainer on one rank, in this process."""

import io

import numpy as np
import pytest

from libai import layers
from libai.config import LazyCall, LazyConfig
from libai.data import CyclicSampler, DistTensorData, Instance
from libai.engine import DefaultTrainer, hooks
from libai.engine.main import evaluate
from libai.errors import ConfigError, DataError, ModelError, TrainingError
from libai.models import GPTForPreTraining
from libai.runtime import flow, nn
from libai.scheduler import WarmupMultiStepLR
from libai.utils import distributed as dist
from tests.logs import logged
from tests.runs import GPT, GPT_SGD, column, metrics
from tests.tiny.classifier import Points
from tests.tiny.data import Tokens

MODES = pytest.mark.parametrize("mode", ["graph.enabled=True", "graph.enabled=False"])
SMALL = "model.cfg.hidden_layers=1", "train.train_iter=4"


def load(folder, *options, config=GPT):
    folder.mkdir(exist_ok=True)
    return LazyConfig.apply_overrides(
        LazyConfig.load(config), [f"train.output_dir={folder}", *SMALL, *options]
    )


class Regression(nn.Module):
    def __init__(self, returns=lambda loss: {"loss": loss}):
        super().__init__()
        self.linear, self.unused, self.returns = nn.Linear(4, 1), layers.Linear(2, 2), returns

    def forward(self, x, labels):
        return self.returns(((self.linear(x)[:, 0] - labels) ** 2).mean())


def regression(folder, *options, **model):
    cfg = load(folder, *options)
    cfg.model = LazyCall(Regression)(**model)
    cfg.dataloader.train.dataset = LazyCall(Points)()
    cfg.dataloader.train.sampler = LazyCall(CyclicSampler)(shuffle=False)
    return cfg


@MODES
def test_updates_equal_adamw_with_one_clipping_norm_in_numpy(tmp_path, mode):
    options = "train.num_accumulation_steps=2", "optim.lr=0.1", "optim.params.clip_grad_max_norm=0.5"
    cfg = regression(tmp_path, mode, *options)
    cfg.lr_scheduler = LazyCall(WarmupMultiStepLR)(warmup_factor=1.0, milestones=[0.5], gamma=0.5)
    trainer = DefaultTrainer(cfg)
    weights = lambda: np.append(*(dist.tton(p) for p in trainer.model.linear.parameters())).astype(np.float64)
    w, m, v, data, losses = weights(), 0, 0, Points(), []
    unused = dist.tton(trainer.model.unused.weight)
    trainer.train()
    for step, lr in enumerate([0.1, 0.1, 0.05, 0.05]):
        rows = slice(step % 2 * 8, step % 2 * 8 + 8)
        x = np.hstack([data.x[rows], np.ones((8, 1))])
        error = x @ w - data.y[rows]
        g = 2 * x.T @ error / 8
        assert np.linalg.norm(g) > 0.5
        g *= 0.5 / np.linalg.norm(g)  # weight and bias are in different groups
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        adam = m / (1 - 0.9 ** (step + 1)) / (np.sqrt(v / (1 - 0.999 ** (step + 1))) + 1e-5)
        w = w - lr * (adam + np.array([0.01] * 4 + [0]) * w)
        losses.append((error**2).mean())
    np.testing.assert_allclose(column(tmp_path), losses, rtol=1e-5)
    np.testing.assert_allclose(weights(), w, atol=1e-5)
    assert column(tmp_path, "lr") == [0.1, 0.1, 0.05, 0.05]
    assert (dist.tton(trainer.model.unused.weight) == unused).all()
    assert isinstance(trainer.graph_train, nn.Graph) == mode.endswith("True")


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "LAMB"])
def test_any_optimizer_and_a_hooks_own_rate_work_alike_in_both_modes(tmp_path, name):
    def halve(trainer):
        for group in trainer.optimizer.param_groups:
            group["lr"] /= 2

    for mode in "True", "False":
        cfg = regression(tmp_path / mode, f"graph.enabled={mode}", "train.scheduler=null")
        cfg.optim = LazyCall(getattr(flow.optim, name))(params=cfg.optim.params, lr=0.1)
        trainer = DefaultTrainer(cfg)
        trainer.register_hooks([hooks.CallbackHook(after_step=halve)])
        trainer.train()
    losses = column(tmp_path / "True")
    np.testing.assert_allclose(losses, column(tmp_path / "False"), rtol=1e-5)
    assert losses[2] != losses[0]


@MODES
@pytest.mark.parametrize(
    ("returns", "error", "message"),
    [
        (lambda loss: loss, ModelError, "returned a Tensor. It must return a dict"),
        (lambda loss: {"cost": loss}, ModelError, r"no loss: its keys are \['cost'\]"),
        (
            lambda loss: {"loss": loss, "rows": flow.stack([loss, loss])},
            ModelError,
            r"'rows' is of shape \(2,\)",
        ),
        (lambda loss: {"loss": loss.detach()}, ModelError, "does not depend on any trainable parameter"),
        (lambda loss: {"loss": loss * float("nan")}, TrainingError, "not finite at iteration 0"),
        (lambda loss: {"loss": flow.sqrt(loss * 0)}, TrainingError, "gradient norm is nan"),
    ],
)
def test_a_model_that_breaks_the_contract_is_told_how(tmp_path, mode, returns, error, message):
    with pytest.raises(error, match=message):
        DefaultTrainer(regression(tmp_path, mode, "graph.required=False", returns=returns)).train()
    assert not list(tmp_path.glob("model_*"))


@MODES
def test_a_batch_that_does_not_fit_the_model_is_named(tmp_path, mode):
    cfg = load(tmp_path, mode)
    cfg.dataloader.train.dataset = LazyCall(Points)()
    with pytest.raises(
        DataError, match=r"field 'x', which GPTForPreTraining.forward\(input_ids, labels, .*\) does not"
    ):
        DefaultTrainer(cfg).train()
    with pytest.raises(
        DataError, match=r"token id is outside the vocabulary of 50 .* input_ids runs from \d+ to [56]\d"
    ):
        DefaultTrainer(load(tmp_path, mode, "model.cfg.vocab_size=50")).train()


def test_a_missing_train_loader_is_named(tmp_path):
    cfg = load(tmp_path)
    del cfg.dataloader["train"]
    with pytest.raises(ConfigError, match="dataloader.train is missing"):
        DefaultTrainer(cfg)


@MODES
def test_evaluation_does_not_change_training(tmp_path, mode):
    on = "train.evaluation.enabled=True", "train.evaluation.eval_period=2"
    for name, options in dict(off=(), on=on, other=(*on, "train.test_micro_batch_size=5")).items():
        DefaultTrainer(load(tmp_path / name, mode, "dropout.p=0.1", *options)).train()
    assert column(tmp_path / "off") == column(tmp_path / "on") == column(tmp_path / "other")
    assert [row["iteration"] for row in metrics(tmp_path / "on") if "lm_loss_PPL" in row] == [1, 3]
    np.testing.assert_allclose(
        *(column(tmp_path / name, "lm_loss_PPL") for name in ("on", "other")), rtol=1e-5
    )


def test_test_sets_of_one_class_keep_their_own_results(tmp_path):
    cfg = load(tmp_path, "graph.enabled=False")
    cfg.dataloader.test.append(cfg.dataloader.test[0].copy())
    cfg.dataloader.test[1].dataset.size = 3
    trainer = DefaultTrainer(cfg)
    results = trainer.test(cfg, trainer.test_loader, trainer.model)
    assert list(results) == ["Tokens_0", "Tokens_1"] and results["Tokens_0"] != results["Tokens_1"]


def cut_to_a_length_of_its_own(samples):
    batch = Instance.stack(samples)
    length = 4 + int(batch.input_ids.tensor[0, 0]) % 3
    return Instance(
        **{
            k: DistTensorData(v.tensor[:, -length:], placement_idx=v.placement_idx)
            for k, v in batch.get_fields().items()
        }
    )


def test_a_graph_compiles_each_new_shape_up_to_its_limit(tmp_path):
    def run(name, *options):
        cfg = load(tmp_path / name, "train.train_iter=8", "train.num_accumulation_steps=2", *options)
        cfg.dataloader.train.collate_fn = cut_to_a_length_of_its_own
        DefaultTrainer(cfg).train()
        return column(tmp_path / name)

    np.testing.assert_allclose(run("graph"), run("eager", "graph.enabled=False"), atol=1e-5)
    with logged() as records:
        np.testing.assert_allclose(
            run("limited", "graph.max_shapes=1", "graph.required=False"),
            column(tmp_path / "eager"),
            atol=1e-5,
        )
    assert "runs eagerly from here on, because the batches come in more than graph.max_shapes=1" in str(
        records
    )


class Marked(GPTForPreTraining):
    @staticmethod
    def set_activation_checkpoint(model):
        for block in model.modules():
            if isinstance(block.to(nn.Module), layers.MLP):
                block.to(nn.graph.GraphModule).activation_checkpointing = True


@pytest.mark.parametrize(
    ("model", "recomputed"), [(GPTForPreTraining, {"mlp", "self_attention"}), (Marked, {"mlp"})]
)
def test_the_chosen_blocks_really_run_twice(tmp_path, model, recomputed):
    def build(name, *options):
        cfg = load(
            tmp_path / name, "train.activation_checkpoint.enabled=True", "train.train_iter=1", *options
        )
        cfg.model._target_ = model
        return DefaultTrainer(cfg)

    graph, eager, calls = build("graph"), build("eager", "graph.enabled=False"), io.StringIO()
    block = eager.model.GPT_model.transformer.layers[0]
    block.mlp.dense_h_to_4h.register_forward_hook(lambda *_: print("mlp", file=calls))
    block.self_attention.dense.register_forward_hook(lambda *_: print("self_attention", file=calls))
    graph.train()
    eager.train()
    # A block that has a hook is also rehearsed once. One whose hook wrote to a list would not be recomputed.
    names = calls.getvalue().split()
    assert {name for name in names if names.count(name) == 3} == recomputed
    again = [op.name for op in graph.graph_train._full_graph_proto.net.op if "Checkpointing" in op.name]
    assert {name for name in ("mlp", "self_attention") if any(f".{name}" in op for op in again)} == recomputed


class Shifted(GPTForPreTraining):
    def forward(self, input_ids, labels):
        return self.loss_func(self.GPT_model(input_ids)[:, :-1], labels[:, 1:])


def test_a_mean_of_means_is_not_silent(tmp_path):
    cfg = load(tmp_path, "graph.enabled=False", "train.num_accumulation_steps=2", config=GPT_SGD)
    cfg.model._target_ = Shifted
    with logged() as records:
        DefaultTrainer(cfg).train()
    assert "each micro-batch is averaged alone" in str(records)


def test_a_subclass_can_replace_parts_and_hooks_see_each_update(tmp_path):
    class Mine(DefaultTrainer):
        @classmethod
        def build_train_loader(cls, cfg, tokenizer=None):
            return [Instance.stack([Tokens()[i] for i in range(8)])], None, None

    trainer, seen = Mine(load(tmp_path, "graph.enabled=False")), []
    note = lambda trainer: seen.append(trainer.iter)
    trainer.register_hooks([hooks.CallbackHook(before_step=note, after_train=note)])
    trainer.train()
    assert seen == [0, 1, 2, 3, 4]
    assert column(tmp_path) == sorted(column(tmp_path), reverse=True)  # one batch, learnt by heart


def test_a_model_that_cannot_fit_is_refused_with_its_size(tmp_path):
    with pytest.raises(ModelError, match=r"11920.9 GiB for a parameter of shape \(100000000000, 32\)"):
        DefaultTrainer(load(tmp_path, "model.cfg.vocab_size=100000000000"))


def test_hooks_may_freeze_thaw_and_assign_parameters_in_both_modes(tmp_path):
    def meddle(trainer):
        weight, bias = trainer.model.linear.parameters()
        weight.requires_grad = trainer.iter != 1
        bias.data = bias.data * 0.5

    for mode in "True", "False":
        trainer = DefaultTrainer(regression(tmp_path / mode, f"graph.enabled={mode}", "optim.lr=0.1"))
        trainer.register_hooks([hooks.CallbackHook(before_step=meddle)])
        trainer.train()
    np.testing.assert_allclose(column(tmp_path / "True"), column(tmp_path / "False"), rtol=1e-5)


def test_graphs_work_in_a_loop_of_ones_own(tmp_path):
    options = "dropout.p=0.1", "train.warmup_ratio=0.5"
    DefaultTrainer(load(tmp_path / "trainer", *options)).train()
    parts = DefaultTrainer(load(tmp_path / "own", *options))
    assert (parts.cfg.train.scheduler.max_iter, parts.cfg.train.scheduler.warmup_iter) == (4, 2)
    parts.graph_train.seed, losses = parts.cfg.train.seed, []
    for _, data in zip(range(4), parts.train_loader, strict=False):
        batch = parts.get_batch(data)
        losses.append(float(dist.tton(parts.graph_train(**batch)["lm_loss"])))
    assert losses == column(tmp_path / "trainer")
    scored = dist.tton(parts.graph_eval(**batch)["lm_loss"])  # while the model is in training mode
    assert scored == pytest.approx(dist.tton(parts.model.eval()(**batch)["lm_loss"]), rel=1e-5)


def twice(samples):
    return Instance.stack(samples + samples)


def test_the_data_position_counts_samples_and_not_rows(tmp_path):
    cfg = load(tmp_path, "graph.enabled=False")
    cfg.dataloader.train.collate_fn = twice
    trainer = DefaultTrainer(cfg)
    trainer.train()
    assert trainer.state_dict()["progress"]["samples"] == 32


class Counter(hooks.HookBase):
    count = 0

    def after_step(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_hook_that_a_script_registers_gets_its_state_back(tmp_path):
    for length, resume in (2, False), (5, True):
        cfg = load(tmp_path, "graph.enabled=False", f"train.train_iter={length}", f"train.resume={resume}")
        trainer, counter = DefaultTrainer(cfg), Counter()
        trainer.register_hooks([counter])
        trainer.train()
    assert (trainer.start_iter, counter.count) == (2, 5)


def test_eval_only_scores_saved_weights_and_never_random_ones_unasked(tmp_path):
    options = "graph.enabled=False", "train.evaluation.enabled=True"
    for resume in False, True:
        with pytest.raises(ConfigError, match="no weights to score"):
            evaluate(load(tmp_path, *options), resume, DefaultTrainer)
    evaluate(load(tmp_path, *options, "train.evaluation.allow_initial_weights=True"), False, DefaultTrainer)
    DefaultTrainer(load(tmp_path, *options)).train()
    evaluate(load(tmp_path, *options), True, DefaultTrainer)
    evaluate(load(tmp_path, f"train.load_weight={tmp_path}/model_best"), False, DefaultTrainer)
    initial, *trained = (row["lm_loss"] for row in metrics(tmp_path, "eval_metrics.json"))
    assert trained == pytest.approx(column(tmp_path, "eval/lm_loss") * 2) and initial != trained[0]
