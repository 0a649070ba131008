"""A researcher's decoder: attention with normalised queries and an output gate, and no positions in odd layers."""

from oneflow import nn

from libai import layers, models


class GatedAttention(nn.Module):
    def __init__(self, width, heads, dropout, i):
        super().__init__()
        self.heads = heads
        self.project = layers.Linear(width, 4 * width, parallel="col", layer_idx=i)
        self.query_norm = layers.RMSLayerNorm(width // heads, layer_idx=i)
        self.rotary = None if i % 2 else layers.Rotary(base=100.0)
        self.attend = layers.DotProductAttention(causal=True, dropout_prob=dropout)
        self.output = layers.Linear(width, width, parallel="row", layer_idx=i)

    def forward(self, x, attention_mask=None, positions=None, cache=None):
        query, key, value, gate = layers.split_heads(self.project(x), self.heads).chunk(4, dim=3)
        query = self.query_norm(query)
        if self.rotary is not None:
            query, key = self.rotary(query, positions), self.rotary(key, positions)
        context = self.attend(query, key, value, attention_mask, cache=cache)
        return self.output(layers.merge_heads(context * gate.sigmoid()))


def gated_decoder(cfg):
    def make_layer(i):
        return layers.Block(
            self_attention=GatedAttention(cfg.width, cfg.heads, cfg.dropout, i),
            mlp=layers.FeedForward(cfg.width, 2 * cfg.width, layer_idx=i),
            input_layernorm=layers.RMSLayerNorm(cfg.width, layer_idx=i),
            post_attention_layernorm=nn.LayerNorm(cfg.width),
            dropout=layers.Dropout(cfg.dropout),
            layer_idx=i,
        )

    embedding, norm = layers.VocabEmbedding(65, cfg.width), layers.RMSLayerNorm(cfg.width, layer_idx=-1)
    return models.CausalLM(models.Decoder(embedding, make_layer, cfg.hidden_layers, norm))
