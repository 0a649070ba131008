"""T5 with all that Flan-T5 has."""

from tests.tiny.fields import use_fields

from .t5 import dataloader, dropout, graph, model, optim, train  # noqa: F401

model.cfg.update(
    hidden_layers=2,
    decoder_layers=2,
    head_size=6,
    relative_attention_num_buckets=8,
    relative_attention_max_distance=6,
    norm="rms",
    bias=False,
    scale_attention=False,
    activation="gelu_tanh",
    gated=True,
    tie_word_embeddings=False,
    activation_dropout_prob="${dropout.p}",
    final_dropout_prob="${dropout.p}",
)
use_fields(
    dataloader,
    "encoder_input_ids=ids decoder_input_ids=short_ids encoder_attn_mask=mask lm_labels=short_labels",
)
