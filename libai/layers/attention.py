"""Multi-head attention, with the heads shared among tensor ranks."""

import enum
from typing import Any

from libai import kernels
from libai.errors import ConfigError
from libai.layers import sharding
from libai.layers.dropout import Dropout, check_probability
from libai.layers.initializers import InitMethod, xavier_normal
from libai.layers.linear import Linear
from libai.layers.micro_batch import dropout_key
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from libai.utils.mesh import divisors

KeyValue = tuple[flow.Tensor, flow.Tensor]


class AttnMaskType(enum.Enum):
    padding = 1
    causal = 2


def check_heads(hidden_size: int, num_heads: int) -> None:
    if num_heads < 1 or hidden_size % num_heads:
        raise ConfigError(
            f"hidden_size={hidden_size} does not divide into {num_heads} attention heads. "
            f"These numbers of heads fit: {divisors(hidden_size)[:12]}."
        )
    if num_heads % (tensor_size := dist.get_tensor_parallel_size()):
        raise ConfigError(
            f"{num_heads} attention heads do not divide among train.dist.tensor_parallel_size={tensor_size} "
            f"ranks. These tensor sizes fit: {divisors(num_heads)}."
        )


class MultiheadAttention(nn.Module):
    """Self or cross attention on [batch, length, hidden].

    `attention_mask` is [batch, 1, queries, keys], with 1 where a query may look. With
    `AttnMaskType.causal`, self attention never looks ahead, with or without a mask. The cache is (keys,
    values), each [batch, heads, length, head_size]. The fusion and scaling flags change nothing: scores
    are always computed in float32, which is what layer scaling makes up for.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        is_cross_attention: bool = False,
        attention_dropout_prob: float = 0.0,
        output_dropout_prob: float = 0.0,
        init_method: InitMethod = xavier_normal,
        output_layer_init_method: InitMethod | None = None,
        bias_dropout_fusion: bool = False,
        scale_mask_softmax_fusion: bool = False,
        apply_query_key_layer_scaling: bool = False,
        attn_mask_type: AttnMaskType = AttnMaskType.padding,
        *,
        layer_idx: int = 0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_heads(hidden_size, num_attention_heads)
        self.hidden_size, self.num_heads = hidden_size, num_attention_heads
        self.head_size = hidden_size // num_attention_heads
        self.is_cross_attention, self.layer_idx = is_cross_attention, layer_idx
        self.attn_mask_type = AttnMaskType(attn_mask_type)
        self.attention_dropout_prob = check_probability(attention_dropout_prob)

        def projection(parts: int) -> Linear:
            # Rows are ordered [head][part][head_size], so a split by rows is a split by heads.
            return Linear(hidden_size, parts * hidden_size, bias, "col", init_method, layer_idx=layer_idx)

        if is_cross_attention:
            self.query, self.key_value = projection(1), projection(2)
        else:
            self.query_key_value = projection(3)
        output_init = output_layer_init_method or init_method
        self.dense = Linear(hidden_size, hidden_size, bias, "row", output_init, layer_idx=layer_idx)
        self.output_dropout = Dropout(output_dropout_prob)

    def _by_head(self, x: flow.Tensor) -> flow.Tensor:
        return x.reshape(x.shape[0], x.shape[1], self.num_heads, x.shape[2] // self.num_heads)

    def _query_key_value(
        self, hidden_states: flow.Tensor, encoder_states: flow.Tensor | None, past: KeyValue | None
    ) -> list[flow.Tensor]:
        cached = [part.transpose(1, 2) for part in past or ()]
        if not self.is_cross_attention:
            query, *new = self._by_head(self.query_key_value(hidden_states)).chunk(3, dim=-1)
            return [
                query,
                *([flow.cat(pair, dim=1) for pair in zip(cached, new, strict=True)] if past else new),
            ]
        if past is None and encoder_states is None:
            raise ValueError("Cross attention needs encoder_states or past_key_value.")
        query = self._by_head(self.query(hidden_states))
        return [query, *(cached or self._by_head(self.key_value(encoder_states)).chunk(2, dim=-1))]

    def forward(
        self,
        hidden_states: flow.Tensor,
        encoder_states: flow.Tensor | None = None,
        attention_mask: flow.Tensor | None = None,
        past_key_value: KeyValue | None = None,
        use_cache: bool = False,
    ) -> Any:
        if self.is_cross_attention or use_cache or past_key_value is not None:
            parts = self._query_key_value(hidden_states, encoder_states, past_key_value)
        else:
            parts = [self._by_head(self.query_key_value(hidden_states))]  # the kernel reads them packed
        dropout_p = self.attention_dropout_prob if self.training else 0.0
        context = kernels.attention(
            *parts,
            mask=None if attention_mask is None else sharding.to_stage(attention_mask, self.layer_idx),
            causal=self.attn_mask_type == AttnMaskType.causal and not self.is_cross_attention,
            dropout_p=dropout_p,
            dropout_key=dropout_key(parts[0]) if dropout_p else None,
        )
        output = self.output_dropout(self.dense(context.flatten(2)))
        return (output, (parts[1].transpose(1, 2), parts[2].transpose(1, 2))) if use_cache else output

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, num_heads={self.num_heads}"
