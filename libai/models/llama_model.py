"""Llama: RMS norms, rotary positions, grouped-query attention and SwiGLU."""

from typing import Any

from omegaconf import DictConfig

from libai.config import configurable
from libai.layers import (
    Block,
    DotProductAttention,
    FeedForward,
    RMSLayerNorm,
    Rotary,
    SelfAttention,
    VocabEmbedding,
)
from libai.models.decoder import CausalLM, Decoder
from libai.models.utils.keywords import arguments_in, keywords_from
from libai.models.utils.weight_init import block_init_methods, init_method_normal


class LlamaModel(Decoder):
    """Token ids [batch, length] to hidden states [batch, length, hidden_size]. `Decoder` has the other inputs.

    It takes a `cfg`, or the same names as arguments, and keeps them in `settings`.

    Args:
        intermediate_size: the inner width of the feed-forward parts.
        num_key_value_heads: the default is one for each attention head.
        head_size: the default is hidden_size / num_attention_heads.
        max_position_embeddings: longer rows are refused.
        rope_theta: the base of the rotary positions.
        initializer_range: the standard deviation of the initial weights.
        use_scaled_init_for_output_weights: divides that by sqrt(2 * hidden_layers) in each branch's last layer.
        bias: whether the linear layers have biases.
        tie_word_embeddings: read by `LlamaForCausalLM`, whose head then uses the embedding's weight.
        amp_enabled: keeps the embeddings in half precision in a CUDA graph with mixed precision.
    """

    @configurable
    def __init__(
        self,
        hidden_layers: int,
        vocab_size: int,
        hidden_size: int,
        intermediate_size: int,
        num_attention_heads: int,
        *,
        num_key_value_heads: int | None = None,
        head_size: int | None = None,
        max_position_embeddings: int = 2048,
        rms_norm_eps: float = 1e-5,
        rope_theta: float = 10000.0,
        attention_dropout_prob: float = 0.0,
        initializer_range: float = 0.02,
        use_scaled_init_for_output_weights: bool = True,
        bias: bool = False,
        tie_word_embeddings: bool = False,
        amp_enabled: bool = False,
    ) -> None:
        settings = arguments_in(locals())
        inits = block_init_methods(initializer_range, hidden_layers, use_scaled_init_for_output_weights)

        def make_layer(layer_idx: int) -> Block:
            attention = SelfAttention(
                hidden_size,
                num_attention_heads,
                num_key_value_heads=num_key_value_heads,
                head_size=head_size,
                bias=bias,
                rotary=Rotary(float(rope_theta)),
                core=DotProductAttention(dropout_prob=attention_dropout_prob),
                layer_idx=layer_idx,
                **inits,
            )
            return Block(
                self_attention=attention,
                mlp=FeedForward(hidden_size, intermediate_size, bias=bias, layer_idx=layer_idx, **inits),
                input_layernorm=RMSLayerNorm(hidden_size, rms_norm_eps, layer_idx),
                post_attention_layernorm=RMSLayerNorm(hidden_size, rms_norm_eps, layer_idx),
                layer_idx=layer_idx,
            )

        super().__init__(
            VocabEmbedding(vocab_size, hidden_size, None, inits["init_method"], amp_enabled),
            make_layer,
            hidden_layers,
            RMSLayerNorm(hidden_size, rms_norm_eps, layer_idx=-1),
            max_positions=max_position_embeddings,
        )
        self.settings = settings

    @classmethod
    def from_config(cls, cfg: DictConfig) -> dict[str, Any]:
        return keywords_from(cfg, LlamaModel)


class LlamaForCausalLM(CausalLM):
    """A `LlamaModel` built from `cfg`, and its head. `CausalLM` has the inputs and outputs."""

    def __init__(self, cfg: DictConfig) -> None:
        model = LlamaModel(cfg)
        super().__init__(
            model,
            tie_word_embeddings=model.settings["tie_word_embeddings"],
            init_method=init_method_normal(model.settings["initializer_range"]),
        )
