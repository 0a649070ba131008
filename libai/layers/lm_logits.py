"""The output head that shares its weight with the token embedding."""

from libai import kernels
from libai.layers import sharding
from libai.layers.cross_entropy import cross_entropy
from libai.layers.matmul import project
from libai.runtime import flow, nn


class LMLogits(nn.Module):
    """Scores on the last stage, split by vocabulary among tensor ranks."""

    def __init__(self, vocab_size: int, bias: bool = False) -> None:
        super().__init__()
        self.layer_idx = -1
        self.bias = sharding.create_parameter((vocab_size,), 0.0, -1, flow.sbp.split(0)) if bias else None

    def forward(self, input: flow.Tensor, word_embeddings: flow.Tensor) -> flow.Tensor:
        logits = project(sharding.to_stage(input, -1), sharding.to_stage(word_embeddings, -1), "col")
        return logits if self.bias is None else kernels.bias_add(logits, self.bias)

    def loss(self, input: flow.Tensor, word_embeddings: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        """The cross-entropy of each token's scores; 0 where the label is negative."""
        return cross_entropy(self(input, word_embeddings), labels)
