"""The base run with SGD, on a decoder with an attention of its own."""

from libai.config import LazyCall
from tests.tiny.fields import use_fields
from tests.tiny.gated_decoder import gated_decoder

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

model = LazyCall(gated_decoder)(cfg=dict(hidden_layers=2, width=16, heads=4, dropout="${dropout.p}"))
use_fields(dataloader, "input_ids=ids attention_mask=mask labels=labels")
