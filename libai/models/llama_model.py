"""Llama: RMS norms, rotary positions, grouped-query attention and SwiGLU."""

from typing import Any

from libai.config import configurable
from libai.layers import AttnMaskType, RMSLayerNorm, TransformerLayer, VocabEmbedding
from libai.layers.kv_cache import Cache, KeyValueCache
from libai.models.utils.heads import lm_outputs, vocabulary_head
from libai.models.utils.keywords import arguments_in, keywords_from
from libai.models.utils.sequences import check_ids, decoding_mask, decoding_positions, token_at
from libai.models.utils.weight_init import block_init_methods, init_method_normal
from libai.runtime import flow, nn


class LlamaModel(nn.Module):
    """Token ids [batch, length] to hidden states [batch, length, hidden], after the final norm.

    `tie_word_embeddings` is for `LlamaForCausalLM`.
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
        super().__init__()
        self.settings = arguments_in(locals())
        self.max_positions = max_position_embeddings
        init = init_method_normal(initializer_range)
        self.embed_tokens = VocabEmbedding(vocab_size, hidden_size, None, init, amp_enabled)
        self.layers = nn.ModuleList(
            TransformerLayer(
                hidden_size,
                intermediate_size,
                num_attention_heads,
                attention_dropout_prob=attention_dropout_prob,
                layernorm_epsilon=rms_norm_eps,
                attn_mask_type=AttnMaskType.causal,
                layer_idx=layer_idx,
                bias=bias,
                norm="rms",
                num_key_value_heads=num_attention_heads
                if num_key_value_heads is None
                else num_key_value_heads,
                head_size=head_size,
                rotary_base=float(rope_theta),
                allow_uneven_heads=True,  # published models have as few as 3 key-value heads
                activation="silu",
                gated=True,
                **block_init_methods(initializer_range, hidden_layers, use_scaled_init_for_output_weights),
            )
            for layer_idx in range(hidden_layers)
        )
        self.norm = RMSLayerNorm(hidden_size, rms_norm_eps, layer_idx=-1)

    @classmethod
    def from_config(cls, cfg: Any) -> dict[str, Any]:
        return keywords_from(cfg, LlamaModel)

    def forward(
        self,
        input_ids: flow.Tensor,
        attention_mask: flow.Tensor | None = None,
        positions: flow.Tensor | None = None,
        cache: Cache | None = None,
    ) -> flow.Tensor:
        check_ids(input_ids, self.max_positions, "max_position_embeddings")
        mask = decoding_mask(attention_mask, input_ids, cache)
        positions = decoding_positions(positions, attention_mask, input_ids, cache)
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x, mask, positions=positions, cache=cache)
        return self.norm(x)


class LlamaForCausalLM(nn.Module):
    """Returns `lm_loss` if it is given `labels` (already shifted), else `prediction_scores`."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.model = LlamaModel(cfg)
        settings = self.model.settings
        self.max_positions = self.model.max_positions
        init = init_method_normal(settings["initializer_range"])
        self.lm_head = vocabulary_head(
            settings["vocab_size"], settings["hidden_size"], False, settings["tie_word_embeddings"], init
        )

    def _head_weight(self) -> flow.Tensor:
        return self.model.embed_tokens.weight if self.lm_head.weight is None else self.lm_head.weight

    def forward(
        self,
        input_ids: flow.Tensor,
        labels: flow.Tensor | None = None,
        attention_mask: flow.Tensor | None = None,
    ) -> dict[str, flow.Tensor]:
        return lm_outputs(self.lm_head, self.model(input_ids, attention_mask), self._head_weight(), labels)

    def next_scores(
        self,
        input_ids: flow.Tensor,
        positions: flow.Tensor,
        attention_mask: flow.Tensor | None = None,
        cache: Cache | None = None,
        encoded: None = None,
    ) -> tuple[flow.Tensor, Cache]:
        """The scores [batch, vocabulary] of the token after `input_ids`, and the cache with them added."""
        cache = KeyValueCache() if cache is None else cache
        last = token_at(self.model(input_ids, attention_mask, positions, cache), -1)
        return self.lm_head(last, self._head_weight()), cache
