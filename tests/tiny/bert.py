"""Post-norm BERT on masked tokens and sentence order."""

from configs.common.models.bert import pretrain_model as model
from tests.tiny.fields import use_fields

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

model.cfg.update(
    hidden_layers=2,
    apply_residual_post_layernorm=True,
    vocab_size=65,
    hidden_size=16,
    num_attention_heads=4,
    intermediate_size=24,
    initializer_range=0.2,
    max_position_embeddings=12,
    hidden_dropout_prob="${dropout.p}",
    attention_probs_dropout_prob="${dropout.p}",
)
use_fields(
    dataloader,
    "input_ids=ids attention_mask=mask tokentype_ids=types ns_labels=label lm_labels=labels loss_mask=scored",
)
