"""A decoder as it would be written for GPUs: on OneFlow's fused ops, and with norms that lack a bias."""

from libai.config import LazyCall
from tests.tiny.fused_model import FusedModel

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

model = LazyCall(FusedModel)(hidden_layers=2, dropout="${dropout.p}")
