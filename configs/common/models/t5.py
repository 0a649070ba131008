"""T5 as Megatron has it. docs/models.md lists the values that give the published ones."""

from omegaconf import DictConfig

from libai.config import LazyCall
from libai.models import T5ForPreTraining, T5Model

cfg = dict(
    vocab_size=30522,
    hidden_size=768,
    hidden_layers=6,
    decoder_layers=None,  # as many as hidden_layers
    num_attention_heads=16,
    head_size=None,  # hidden_size / num_attention_heads
    intermediate_size=1536,
    embedding_dropout_prob=0.1,
    hidden_dropout_prob=0.1,
    attention_probs_dropout_prob=0.1,
    activation_dropout_prob=0.0,
    final_dropout_prob=0.0,
    max_position_embeddings=512,
    relative_attention_num_buckets=0,  # above 0, a relative bias replaces the learned positions
    relative_attention_max_distance=128,
    initializer_range=0.02,
    norm="layer",
    layernorm_eps=1e-5,
    bias=True,
    scale_attention=True,
    activation="gelu",
    gated=False,
    tie_word_embeddings=True,
    scale_output=False,
    apply_residual_post_layernorm=False,
    amp_enabled=False,
    # These four never change a result.
    bias_gelu_fusion=True,
    bias_dropout_fusion=True,
    scale_mask_softmax_fusion=True,
    apply_query_key_layer_scaling=True,
)
cfg = DictConfig(cfg)

t5_model = LazyCall(T5Model)(cfg=cfg)
pretrain_model = LazyCall(T5ForPreTraining)(cfg=cfg)
