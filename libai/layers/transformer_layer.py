"""The one transformer block that all models share."""

import functools
from typing import Any

from libai.layers import sharding
from libai.layers.attention import AttnMaskType, MultiheadAttention
from libai.layers.droppath import DropPath
from libai.layers.initializers import InitMethod, xavier_normal
from libai.layers.layer_norm import LayerNorm
from libai.layers.mlp import MLP
from libai.runtime import flow, nn


class TransformerLayer(nn.Module):
    """Pre-norm self attention, cross attention if `is_decoder`, and an MLP, on [batch, length, hidden].

    With `apply_residual_post_layernorm` each residual is taken after its norm. With `use_cache` the layer
    returns (output, cache); the cache holds self attention's keys and values, then cross attention's.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        is_decoder: bool = False,
        attention_dropout_prob: float = 0.0,
        output_dropout_prob: float = 0.0,
        drop_path_prob: float = 0.0,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod = xavier_normal,
        output_layer_init_method: InitMethod | None = None,
        bias_gelu_fusion: bool = False,
        bias_dropout_fusion: bool = False,
        scale_mask_softmax_fusion: bool = False,
        apply_query_key_layer_scaling: bool = False,
        apply_residual_post_layernorm: bool = False,
        attn_mask_type: AttnMaskType = AttnMaskType.padding,
        *,
        layer_idx: int = 0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.hidden_size, self.ffn_hidden_size = hidden_size, ffn_hidden_size
        self.num_attention_heads, self.is_decoder = num_attention_heads, is_decoder
        self.attention_dropout_prob, self.output_dropout_prob = attention_dropout_prob, output_dropout_prob
        self.init_method, self.output_layer_init_method = init_method, output_layer_init_method or init_method
        self.apply_residual_post_layernorm, self.attn_mask_type = (
            apply_residual_post_layernorm,
            attn_mask_type,
        )
        self.layer_idx, self.has_bias = layer_idx, bias

        norm = functools.partial(LayerNorm, hidden_size, layernorm_epsilon, bias=bias, layer_idx=layer_idx)
        self.drop_path = DropPath(drop_path_prob)
        self.input_layernorm = norm()
        self.self_attention = self.build_attention(is_cross_attention=False)
        self.post_attention_layernorm = norm()
        if is_decoder:
            self.cross_attention = self.build_attention(is_cross_attention=True)
            self.post_cross_attention_layernorm = norm()
        self.mlp = MLP(
            hidden_size,
            ffn_hidden_size,
            output_dropout_prob,
            init_method,
            output_layer_init_method,
            layer_idx=layer_idx,
            bias=bias,
        )

    def build_attention(self, is_cross_attention: bool = False) -> nn.Module:
        return MultiheadAttention(
            self.hidden_size,
            self.num_attention_heads,
            is_cross_attention,
            self.attention_dropout_prob,
            self.output_dropout_prob,
            self.init_method,
            self.output_layer_init_method,
            attn_mask_type=self.attn_mask_type,
            layer_idx=self.layer_idx,
            bias=self.has_bias,
        )

    def _add(self, x: flow.Tensor, normed: flow.Tensor, branch: flow.Tensor) -> flow.Tensor:
        return (normed if self.apply_residual_post_layernorm else x) + self.drop_path(branch)

    def forward(
        self,
        hidden_states: flow.Tensor,
        attention_mask: flow.Tensor | None = None,
        encoder_states: flow.Tensor | None = None,
        encoder_attention_mask: flow.Tensor | None = None,
        past_key_value: tuple[flow.Tensor, ...] | None = None,
        use_cache: bool = False,
    ) -> Any:
        past, cache = tuple(past_key_value or ()), ()
        x = sharding.to_stage(hidden_states, self.layer_idx)
        normed = self.input_layernorm(x)
        branch = self.self_attention(
            normed, attention_mask=attention_mask, past_key_value=past[:2] or None, use_cache=use_cache
        )
        if use_cache:
            branch, cache = branch
        x = self._add(x, normed, branch)
        normed = self.post_attention_layernorm(x)
        if self.is_decoder:
            branch = self.cross_attention(
                normed,
                encoder_states,
                encoder_attention_mask,
                past_key_value=past[2:] or None,
                use_cache=use_cache,
            )
            if use_cache:
                branch, cache = branch[0], cache + branch[1]
            x = self._add(x, normed, branch)
            normed = self.post_cross_attention_layernorm(x)
        x = self._add(x, normed, self.mlp(normed))
        return (x, cache) if use_cache else x
