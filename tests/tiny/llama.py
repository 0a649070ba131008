"""A Llama whose 3 key-value heads do not divide among tensor ranks."""

from configs.common.models.llama import pretrain_model as model
from tests.tiny.fields import use_fields

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

model.cfg.update(
    hidden_layers=2,
    vocab_size=65,
    hidden_size=16,
    intermediate_size=24,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_size=4,
    initializer_range=0.2,
    attention_dropout_prob="${dropout.p}",
)
use_fields(dataloader, "input_ids=ids attention_mask=mask labels=labels")
