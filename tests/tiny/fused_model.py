"""The model of fused.py."""

import oneflow as flow
from oneflow import nn

from libai import layers
from libai.utils import distributed as dist

WIDTH, HEAD = 16, 4


class Block(nn.Module):
    def __init__(self, dropout, layer_idx):
        super().__init__()
        self.p, self.layer_idx = dropout, layer_idx
        self.unbiased = layers.LayerNorm(WIDTH, bias=False, layer_idx=layer_idx)
        self.plain = layers.LayerNorm(WIDTH, elementwise_affine=False, layer_idx=layer_idx)
        self.stock, self.rms = nn.LayerNorm(WIDTH, bias=False), nn.RMSNorm(WIDTH)
        self.qkv = layers.Linear(WIDTH, 3 * WIDTH, parallel="col", layer_idx=layer_idx)
        self.gate, self.up = (layers.Linear(WIDTH, WIDTH, parallel="col", layer_idx=layer_idx) for _ in "gu")
        self.out, self.down = (
            layers.Linear(WIDTH, WIDTH, parallel="row", skip_bias_add=True, layer_idx=layer_idx) for _ in "od"
        )

    def forward(self, x, mask):
        placement, p = dist.get_layer_placement(self.layer_idx), self.p if self.training else 0.0
        x, mask = x.to_global(placement=placement), mask.to_global(placement=placement)
        scores, value = flow._C.fused_self_attention(self.qkv(self.unbiased(x)).transpose(0, 1), HEAD, 0.5)
        padded = flow._C.fused_scale_mask_softmax_dropout(scores, mask, fill_value=-1e4, p=p)[0]
        causal = flow._C.fused_scale_tril_softmax_mask_scale(
            scores, p=p, diagonal=0, tril_scale_value=1.0, tril_fill_value=-1e4
        )[0]
        context = flow.matmul(padded + causal, value).transpose(1, 2).flatten(2)
        x = self.plain(x + flow._C.fused_bias_add_dropout(*self.out(context), p=p, axis=2))
        inner = flow._C.fused_fast_gelu_mul(self.gate(self.rms(x)), self.up(self.stock(x)))
        return x + flow._C.fused_bias_add_dropout(*self.down(inner), p=p, axis=2)


class FusedModel(nn.Module):
    def __init__(self, hidden_layers, dropout):
        super().__init__()
        self.tokens = layers.VocabEmbedding(65, WIDTH)
        self.blocks = nn.ModuleList([Block(dropout, index) for index in range(hidden_layers)])
        self.head, self.loss = layers.LMLogits(65), layers.ParallelCrossEntropyLoss()

    def forward(self, input_ids, labels):
        x, mask = self.tokens(input_ids), (input_ids % 5 != 0).unsqueeze(1).unsqueeze(1)
        for block in self.blocks:
            x = block(x, mask)
        return {"lm_loss": layers.token_mean(self.loss(self.head(x, self.tokens.weight), labels), labels)}
