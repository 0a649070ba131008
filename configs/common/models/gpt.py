"""GPT-2. Change its sizes as `model.cfg.hidden_size` and so on."""

from omegaconf import DictConfig

from libai.config import LazyCall
from libai.models import GPTForPreTraining, GPTModel

cfg = dict(
    hidden_layers=6,
    vocab_size=30522,
    hidden_size=384,
    ffn_hidden_size=1536,
    num_attention_heads=12,
    max_seq_length=1024,
    embedding_dropout_prob=0.0,
    attention_dropout_prob=0.0,
    output_dropout_prob=0.0,
    layernorm_epsilon=1e-5,
    initializer_range=0.02,
    use_scaled_init_for_output_weights=True,
    apply_residual_post_layernorm=False,
    bias=True,
    activation="gelu",  # the published GPT-2 has "gelu_tanh"
    amp_enabled=False,
    # These four never change a result.
    bias_gelu_fusion=True,
    bias_dropout_fusion=True,
    scale_mask_softmax_fusion=True,
    apply_query_key_layer_scaling=True,
)
cfg = DictConfig(cfg)

gpt_model = LazyCall(GPTModel)(cfg=cfg)
pretrain_model = LazyCall(GPTForPreTraining)(cfg=cfg)
