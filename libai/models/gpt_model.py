"""GPT-2: learned positions, pre-norm blocks, and a head tied to the token embedding."""

from typing import Any

from libai.config import configurable
from libai.errors import DataError
from libai.layers import (
    AttnMaskType,
    Dropout,
    Embedding,
    LayerNorm,
    LMLogits,
    TransformerLayer,
    VocabEmbedding,
)
from libai.layers.cross_entropy import cross_entropy, token_mean
from libai.layers.initializers import InitMethod
from libai.layers.sharding import gather_weight
from libai.models.utils.keywords import keywords_from
from libai.models.utils.weight_init import init_method_normal, scaled_init_method_normal
from libai.runtime import flow, nn


class GPTEmbedding(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        max_seq_length: int,
        init_method: InitMethod,
        embedding_dropout_prob: float = 0.0,
        amp_enabled: bool = False,
    ) -> None:
        super().__init__()
        self.max_seq_length = max_seq_length
        self.token_embeddings = VocabEmbedding(vocab_size, hidden_size, None, init_method, amp_enabled)
        self.position_embeddings = Embedding(max_seq_length, hidden_size, None, init_method, amp_enabled)
        self.dropout = Dropout(embedding_dropout_prob)

    def forward(self, input_ids: flow.Tensor) -> flow.Tensor:
        if input_ids.ndim != 2 or input_ids.shape[1] > self.max_seq_length:
            raise DataError(
                f"input_ids has shape {tuple(input_ids.shape)}, but the model takes [batch, length] with a "
                f"length of at most max_seq_length={self.max_seq_length}."
            )
        positions = gather_weight(self.position_embeddings.weight)[: input_ids.shape[1]]
        return self.dropout(self.token_embeddings(input_ids) + positions)


class Transformer(nn.Module):
    def __init__(self, layers: list[nn.Module], final_norm: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.layernorm_f = final_norm

    def forward(self, hidden_states: flow.Tensor) -> flow.Tensor:
        for layer in self.layers:
            hidden_states = layer(hidden_states)
        return self.layernorm_f(hidden_states)


class GPTModel(nn.Module):
    """Token ids [batch, length] to logits [batch, length, vocabulary].

    `bias=False` leaves the biases out of all linear layers and norms. The fusion and scaling flags never
    change a result.
    """

    @configurable
    def __init__(
        self,
        hidden_layers: int,
        vocab_size: int,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        max_seq_length: int = 1024,
        embedding_dropout_prob: float = 0.0,
        attention_dropout_prob: float = 0.0,
        output_dropout_prob: float = 0.0,
        layernorm_epsilon: float = 1e-5,
        initializer_range: float = 0.02,
        use_scaled_init_for_output_weights: bool = True,
        bias_gelu_fusion: bool = False,
        bias_dropout_fusion: bool = False,
        scale_mask_softmax_fusion: bool = False,
        apply_query_key_layer_scaling: bool = False,
        apply_residual_post_layernorm: bool = False,
        amp_enabled: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        init = output_init = init_method_normal(initializer_range)
        if use_scaled_init_for_output_weights:
            output_init = scaled_init_method_normal(initializer_range, hidden_layers)
        self.embeddings = GPTEmbedding(
            vocab_size, hidden_size, max_seq_length, init, embedding_dropout_prob, amp_enabled
        )
        layers = [
            TransformerLayer(
                hidden_size,
                ffn_hidden_size,
                num_attention_heads,
                attention_dropout_prob=attention_dropout_prob,
                output_dropout_prob=output_dropout_prob,
                layernorm_epsilon=layernorm_epsilon,
                init_method=init,
                output_layer_init_method=output_init,
                apply_residual_post_layernorm=apply_residual_post_layernorm,
                attn_mask_type=AttnMaskType.causal,
                layer_idx=layer_idx,
                bias=bias,
            )
            for layer_idx in range(hidden_layers)
        ]
        self.transformer = Transformer(
            layers, LayerNorm(hidden_size, layernorm_epsilon, bias=bias, layer_idx=-1)
        )
        self.lm_head = LMLogits(vocab_size, bias=False)

    @classmethod
    def from_config(cls, cfg: Any) -> dict[str, Any]:
        return keywords_from(cfg, GPTModel)

    def forward(self, input_ids: flow.Tensor) -> flow.Tensor:
        hidden_states = self.transformer(self.embeddings(input_ids))
        return self.lm_head(hidden_states, self.embeddings.token_embeddings.weight)


class GPTLoss(nn.Module):
    """Cross-entropy, averaged over the scored tokens of the whole update. A label of -100 is not scored."""

    def forward(self, logits: flow.Tensor, lm_labels: flow.Tensor) -> dict[str, flow.Tensor]:
        return {"lm_loss": token_mean(cross_entropy(logits, lm_labels), lm_labels)}


class GPTForPreTraining(nn.Module):
    """Returns `lm_loss` if it is given `labels` (already shifted), else `prediction_scores`."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.GPT_model = GPTModel(cfg)
        self.loss_func = GPTLoss()

    def forward(self, input_ids: flow.Tensor, labels: flow.Tensor | None = None) -> dict[str, flow.Tensor]:
        logits = self.GPT_model(input_ids)
        return {"prediction_scores": logits} if labels is None else self.loss_func(logits, labels)
