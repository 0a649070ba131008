"""A small model, hooks and optimizers, each with switches for things that PyTorch users write without a thought."""

import random

import numpy as np
import oneflow as flow
import oneflow.nn.functional as F
from oneflow import nn

from libai import layers, parallel
from libai.engine import hooks

WIDTH, VOCABULARY = 12, 20
SETTINGS = {"gain": 1.0}


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Block(nn.Module):
    def __init__(self, idioms, layer_idx):
        super().__init__()
        self.idioms, self.layer_idx = idioms, layer_idx
        self.norm = layers.LayerNorm(WIDTH, bias="bare_norm" not in idioms, layer_idx=layer_idx)
        self.up = layers.Linear(WIDTH, 2 * WIDTH, parallel="col", layer_idx=layer_idx)
        self.down = layers.Linear(2 * WIDTH, WIDTH, parallel="row", layer_idx=layer_idx)
        self.drop = layers.Dropout(0.2, batch_dim=1) if "batch_dim" in idioms else nn.Dropout(0.2)
        self.calls = 0
        if "super" in idioms:
            self.doubled = Doubled(WIDTH, WIDTH)
        if "routing" in idioms:
            self.experts = nn.ModuleList([nn.Linear(WIDTH, WIDTH) for _ in range(2)])
        if "buffer" in idioms or "assigned_buffer" in idioms:
            self.register_buffer("mean", flow.zeros(WIDTH))

    def forward(self, x):
        idioms, h = self.idioms, F.gelu(self.up(self.norm(x)))
        if "split_softmax" in idioms:
            h = h * flow.softmax(h, dim=-1)
        if "normalized" in idioms:
            h = F.normalize(h, dim=-1) + 0.1 * h.cumsum(-1)
        h = self.down(h)
        if "free_tensor" in idioms:
            h = h * SETTINGS["table"]
        if "batch_dim" in idioms or "sequence_first" in idioms:
            h = self.drop(h.transpose(0, 1)).transpose(0, 1)
        else:
            h = self.drop(h)
        if "functional_dropout" in idioms:
            h = F.dropout(h, 0.3, self.training)
        if "noise" in idioms and self.training:
            h = h + 0.3 * flow.randn_like(h) * (flow.rand(h.shape[0], 1, 1, device=h.device) > 0.5)
        if "super" in idioms:
            h = self.doubled(h) * (1 if isinstance(self.doubled, Doubled) else 0)
        if "counter" in idioms and self.training:
            self.calls += 1
            h = h / self.calls
        if "buffer" in idioms:
            if self.training:
                with flow.no_grad():
                    self.mean.mul_(0.5).add_(h.mean(dim=(0, 1)))
            h = h - self.mean.clone()
        if "assigned_buffer" in idioms:
            h = h - self.mean
            if self.training:
                self.mean = 0.5 * self.mean + h.detach().mean(dim=(0, 1))
        if "late_buffer" in idioms:
            if not hasattr(self, "steps"):
                self.register_buffer("steps", flow.ones(1))
            h = h / self.steps
            if self.training:
                self.steps = self.steps + 1
        if "routing" in idioms:
            h = self.routed(h.reshape(-1, WIDTH)).reshape(h.shape)
        if "extra_loss" in idioms:
            layers.step_context().add_loss("size", 0.1 * (h * h).mean())
            layers.step_context().log("level", h.mean())
        return x + h

    def routed(self, rows):
        result = flow.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            chosen = flow.nonzero((rows[:, 0] > 0) == bool(number))[:, 0]
            result = result.index_add(0, chosen, expert(rows.index_select(0, chosen)))
        return result


class Net(nn.Module):
    def __init__(self, idioms):
        super().__init__()
        self.idioms = idioms = tuple(idioms)
        self.tokens = layers.VocabEmbedding(VOCABULARY, WIDTH, init_method=nn.init.normal_)
        self.blocks = nn.ModuleList([Block(idioms, index) for index in range(4 if "deep" in idioms else 2)])
        self.head = layers.Linear(WIDTH, VOCABULARY, parallel="col", layer_idx=-1)
        self.loss = layers.ParallelCrossEntropyLoss()
        self.scale, self.weights, self.count, self.seen = 1.0, {"lm": 1.0}, 0, []
        self.register_buffer("offset", flow.zeros(WIDTH))
        SETTINGS["gain"] = 1.0
        table = flow.linspace(0, 1, WIDTH).to_global(
            placement=self.tokens.weight.placement, sbp=parallel.sbp()
        )
        SETTINGS["table"] = table.to_global(sbp=parallel.sbp(tensor=flow.sbp.split(0)))
        if "tied" in idioms:
            self.blocks[-1].up.weight, self.head.weight = self.blocks[0].up.weight, self.tokens.weight
        if "gradient_hook" in idioms:
            self.blocks[0].down.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        if "forward_hook" in idioms:
            self.blocks[0].down.register_forward_hook(lambda module, inputs, output: output.tanh())
        if "recording_hook" in idioms:
            self.blocks[0].register_forward_hook(lambda module, inputs, output: self.seen.append(1))

    def forward(self, input_ids, labels):
        idioms = self.idioms
        x = first = self.tokens(input_ids) * self.scale * SETTINGS["gain"] + self.offset
        if "recording_hook" in idioms:
            x = x / (1 + 0.1 * len(self.seen))
        if "arange" in idioms:
            x = x * (flow.arange(x.shape[1], device=x.device) > 0).reshape(1, -1, 1)
        if "local_constant" in idioms:
            x = x + flow.tensor(np.linspace(0, 1, WIDTH), dtype=flow.float32).to(x.device)
        if "python_random" in idioms and self.training:
            x = x * (0.5 + random.random())
        if "iteration" in idioms and self.training:
            x = x / (1 + layers.step_context().iteration)
        if "counter_across_stages" in idioms and self.training:
            self.count += 1
        for block in self.blocks:
            x = block(x)
        if "counter_across_stages" in idioms:
            x = x / self.count
        if "long_residual" in idioms:
            x = x + first
        if "item" in idioms:
            x = x / (1 + self.head.weight.abs().max().item())
        if "branch" in idioms and self.head.bias.abs().sum() > 0:
            x = -x
        scores = self.head(x)
        if "stock_loss" in idioms:
            loss = F.cross_entropy(scores.reshape(-1, VOCABULARY), labels.clamp(min=0).reshape(-1))
        else:
            loss = layers.token_mean(self.loss(scores, labels), labels)
        if "penalty" in idioms:
            loss = loss + 0.01 * sum((p * p).sum() for p in self.parameters())
        return {"lm_loss": loss * self.weights["lm"], "spread": (scores * scores).mean()}


class Meddler(hooks.HookBase):
    def before_step(self):
        model, step, idioms = self.trainer.model, self.trainer.iter, self.trainer.model.idioms
        if "annealed" in idioms:
            model.scale = 1 / (1 + step)
        if "dict_value" in idioms and step == 1:
            model.weights["lm"] = 0.5
        if "global_value" in idioms:
            SETTINGS["gain"] = 2.0 if step else 1.0
        if "dropout_rate" in idioms and step == 1:
            model.blocks[0].drop.p = 0.6
        if "eval_mode" in idioms and step == 1:
            model.blocks[-1].eval()
        if "buffer_data" in idioms:
            model.offset.data = model.offset * 0 + 0.2 * step
        if "frozen" in idioms:
            model.tokens.weight.requires_grad = step != 1
        if "shrunk" in idioms:
            model.head.weight.data = model.head.weight.data * 0.9
        if "new_rate" in idioms and step == 1:
            for group in self.trainer.optimizer.param_groups:
                group["lr"] *= 2


class SignMomentum(flow.optim.Optimizer):
    """Written as in PyTorch, with a step that is scaled by the norm of the whole tensor."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    @flow.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["average"] = 0.5 * state.get("average", 0) + p.grad
                p.add_(state["average"] / (state["average"].norm() + 0.1), alpha=-group["lr"])


# What a graph must run itself, with at most a new compilation when a hook has changed something.
TRACEABLE = [
    "bare_norm",
    "split_softmax",
    "normalized",
    "batch_dim",
    "functional_dropout",
    "super",
    "extra_loss",
    "tied",
    "gradient_hook",
    "forward_hook",
    "long_residual",
    "stock_loss",
    "penalty",
    "dict_value",
    "global_value",
    "dropout_rate",
    "eval_mode",
    "buffer_data",
    "frozen",
    "shrunk",
    "new_rate",
]
# These advance once for each micro-batch, so their reference has the same number of micro-batches.
PER_MICRO_BATCH = ["counter", "buffer", "assigned_buffer", "late_buffer", "recording_hook", "python_random"]
EAGER = [
    "noise",
    "routing",
    "arange",
    "local_constant",
    "iteration",
    "item",
    "branch",
    "annealed",
] + PER_MICRO_BATCH
OPTIMIZERS = {"sgd": flow.optim.SGD, "lamb": flow.optim.LAMB, "own": SignMomentum}
