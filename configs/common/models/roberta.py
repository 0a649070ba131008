"""RoBERTa. Change its sizes as `model.cfg.hidden_size` and so on."""

from omegaconf import DictConfig

from libai.config import LazyCall
from libai.models import RobertaForCausalLM, RobertaForPreTraining, RobertaModel

cfg = dict(
    vocab_size=50265,
    hidden_size=768,
    hidden_layers=12,
    num_attention_heads=12,
    intermediate_size=3072,
    hidden_dropout_prob=0.1,
    attention_probs_dropout_prob=0.1,
    max_position_embeddings=514,  # for 512 tokens, which start at pad_token_id + 1
    pad_token_id=1,
    num_tokentypes=1,
    add_pooling_layer=True,  # the two language models never have one
    initializer_range=0.02,
    layernorm_eps=1e-5,
    activation="gelu",
    apply_residual_post_layernorm=False,  # True gives the published, post-norm RoBERTa
    amp_enabled=False,
    # These four never change a result.
    bias_gelu_fusion=True,
    bias_dropout_fusion=True,
    scale_mask_softmax_fusion=True,
    apply_query_key_layer_scaling=True,
)
cfg = DictConfig(cfg)

roberta_model = LazyCall(RobertaModel)(cfg=cfg)
roberta_causal_lm = LazyCall(RobertaForCausalLM)(cfg=cfg)
pretrain_model = LazyCall(RobertaForPreTraining)(cfg=cfg)
