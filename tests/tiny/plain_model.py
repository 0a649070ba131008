"""A model and an optimizer as in PyTorch, with what rounds by the layout; and ways to spoil the model."""

import random

import oneflow as flow
from oneflow import nn
from oneflow.nn import functional as F

from libai import layers
from libai.utils import distributed as dist

WIDTH = 24


class Block(nn.Module):
    def __init__(self, layer_idx, dropout):
        super().__init__()
        self.layer_idx, self.dropout = layer_idx, dropout
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.down(flow.tanh(self.up(self.norm(x)))), self.dropout, self.training)


class PlainModel(nn.Module):
    """A stock loss with ignored labels, a `mean()`, a tied head, a cached table, and a branch on the data."""

    def __init__(self, hidden_layers=4, dropout=0.0, flaw=None):
        super().__init__()
        self.flaw, self.calls, self.drift, self.wave = flaw, 0, flow.zeros(()), None
        self.first_stage = dist.get_layer_placement(0)
        self.tokens, self.places = nn.Embedding(65, WIDTH), nn.Parameter(flow.zeros(8, WIDTH))
        self.rare = nn.Parameter(flow.zeros(WIDTH))
        if flaw == "batch_norm":
            self.norm = nn.BatchNorm1d(8)
        if flaw == "hooked":  # ZeRO 3 splits the weights of LiBai's layers only
            self.mix = layers.Linear(WIDTH, WIDTH)
            self.mix.weight.register_hook(lambda gradient: gradient / 2)
        self.blocks = nn.ModuleList([Block(index, dropout) for index in range(hidden_layers)])

    def forward(self, input_ids, labels):
        if self.wave is None:
            self.wave = (
                flow.arange(WIDTH)
                .float()
                .sin()
                .to_global(self.first_stage, dist.get_nd_sbp([flow.sbp.broadcast] * 2))
            )
        x = first = self.tokens(input_ids) * 0.3 + self.places + self.wave
        if self.training and input_ids[0, 0].item() % 3 == 0:
            x = x + self.rare
        if self.flaw == "hooked":
            x = self.mix(x)
        for block in self.blocks:
            x = block(x)
            if self.flaw == "skips":
                x = x + first.to_global(placement=dist.get_layer_placement(block.layer_idx))
            if self.flaw == "shares":
                x = x * (1 + self.rare.to_global(placement=dist.get_layer_placement(block.layer_idx)))
        logits = flow.matmul(x, self.tokens.weight.to_global(placement=x.placement).T) / WIDTH
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=-100)
        return {"lm_loss": loss * self._factor(), "size_loss": (x * x).mean() / 100, "peak": x.max()}

    def _factor(self):
        if self.flaw == "counts":
            self.calls += 1
        if self.flaw == "drifts":
            self.drift = self.drift + 0.01
            return 1 + self.drift
        return (
            random.random()
            if self.flaw == "draws"
            else {"huge": 1e9, "undefined": float("nan")}.get(self.flaw, 1.0)
        )


class TrustRatio(flow.optim.Optimizer):
    """Momentum, scaled by the norms of whole tensors, with noise."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    @flow.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    momentum = self.state[p].setdefault("momentum", flow.zeros_like(p))
                    momentum.mul_(0.9).add_(p.grad)
                    ratio = (p.norm() + 1) / (momentum.norm() + 1e-3)
                    p.sub_(momentum * ratio * (group["lr"] * (1 + random.random())))
