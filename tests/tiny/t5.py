"""T5 with learned positions, and a mask for each query."""

from configs.common.models.t5 import pretrain_model as model
from tests.tiny.fields import use_fields

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

model.cfg.update(
    hidden_layers=1,
    embedding_dropout_prob="${dropout.p}",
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
    "encoder_input_ids=ids decoder_input_ids=ids encoder_attn_mask=square_mask decoder_attn_mask=mask "
    "encoder_decoder_attn_mask=mask lm_labels=labels loss_mask=scored",
)
