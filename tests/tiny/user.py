"""The base run with SGD, on a user's own model."""

from libai.config import LazyCall
from tests.tiny.user_model import UserModel

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

model = LazyCall(UserModel)(hidden_layers=4, dropout="${dropout.p}", on_self=False)
optim.lr = 0.02
