"""The transformer's feed-forward part."""

from libai import kernels
from libai.layers.dropout import Dropout
from libai.layers.initializers import InitMethod, xavier_normal
from libai.layers.linear import Linear
from libai.runtime import flow, nn


class MLP(nn.Module):
    """Linear, exact GELU, linear, dropout. The fusion flags change nothing: what can be fused always is."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        output_dropout_prob: float = 0.0,
        init_method: InitMethod = xavier_normal,
        output_layer_init_method: InitMethod | None = None,
        bias_gelu_fusion: bool = False,
        bias_dropout_fusion: bool = False,
        *,
        layer_idx: int = 0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.dense_h_to_4h = Linear(
            hidden_size, ffn_hidden_size, bias, "col", init_method, skip_bias_add=True, layer_idx=layer_idx
        )
        self.dense_4h_to_h = Linear(
            ffn_hidden_size,
            hidden_size,
            bias,
            "row",
            output_layer_init_method or init_method,
            layer_idx=layer_idx,
        )
        self.dropout = Dropout(output_dropout_prob)

    def forward(self, hidden_states: flow.Tensor) -> flow.Tensor:
        return self.dropout(self.dense_4h_to_h(kernels.bias_gelu(*self.dense_h_to_4h(hidden_states))))
