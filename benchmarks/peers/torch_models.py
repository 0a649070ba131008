"""The workloads' models in PyTorch, on its fused attention. Each returns its loss."""

import torch
from torch import nn
from torch.nn import functional


def table(rows, width):
    embedding = nn.Embedding(rows, width)
    nn.init.normal_(embedding.weight, std=0.02)
    return embedding


class Block(nn.Module):
    """Pre-norm, or post-norm as BERT has it."""

    def __init__(self, w):
        super().__init__()
        self.heads, self.dropout, self.family = w.heads, w.dropout, w.family
        self.norms = nn.ModuleList(nn.LayerNorm(w.width) for _ in range(2))
        self.query_key_value, self.dense = nn.Linear(w.width, 3 * w.width), nn.Linear(w.width, w.width)
        self.mlp = nn.Sequential(nn.Linear(w.width, w.inner), nn.GELU(), nn.Linear(w.inner, w.width))

    def attend(self, x, mask):
        parts = self.query_key_value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2).chunk(3, -1)
        context = functional.scaled_dot_product_attention(*parts, mask, self.dropout, self.family == "gpt")
        return self.dense(context.transpose(1, 2).flatten(2))

    def forward(self, x, mask=None):
        if self.family == "bert":
            x = self.norms[0](x + functional.dropout(self.attend(x, mask), self.dropout))
            return self.norms[1](x + functional.dropout(self.mlp(x), self.dropout))
        x = x + self.attend(self.norms[0](x), mask)
        return x + self.mlp(self.norms[1](x))


class LlamaBlock(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.size, keys = w.width // w.heads, w.width // w.heads * w.key_value_heads
        self.norms = nn.ModuleList(nn.RMSNorm(w.width, 1e-5) for _ in range(2))
        self.projections = nn.ModuleList(nn.Linear(w.width, n, bias=False) for n in (w.width, keys, keys))
        self.dense, self.down = (nn.Linear(n, w.width, bias=False) for n in (w.width, w.inner))
        self.gate, self.up = (nn.Linear(w.width, w.inner, bias=False) for _ in range(2))
        angles = torch.arange(w.length)[:, None] * 1e4 ** (-torch.arange(0, self.size, 2) / self.size)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def turn(self, x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)

    def forward(self, x):
        normed = self.norms[0](x)
        q, k, v = (p(normed).unflatten(-1, (-1, self.size)).transpose(1, 2) for p in self.projections)
        context = functional.scaled_dot_product_attention(
            self.turn(q), self.turn(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.dense(context.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Head(nn.Sequential):
    def forward(self, x, labels):
        return loss_of(super().forward(x), labels)


class Embeddings(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.tokens = table(w.vocabulary, w.width)
        self.positions = None if w.family == "llama" else nn.Parameter(0.02 * torch.randn(w.length, w.width))

    def forward(self, ids):
        return self.tokens(ids) if self.positions is None else self.tokens(ids) + self.positions


class Decoder(nn.Module):
    def __init__(self, w):
        super().__init__()
        block, norm = (LlamaBlock, nn.RMSNorm) if w.family == "llama" else (Block, nn.LayerNorm)
        self.embeddings, self.blocks = Embeddings(w), nn.Sequential(*(block(w) for _ in range(w.layers)))
        self.head = Head(norm(w.width), nn.Linear(w.width, w.vocabulary, bias=False))
        self.head[1].weight = self.embeddings.tokens.weight

    def forward(self, input_ids, labels):
        return self.head(self.blocks(self.embeddings(input_ids)), labels)


class Bert(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.embeddings = nn.Sequential(Embeddings(w), nn.LayerNorm(w.width), nn.Dropout(w.dropout))
        self.blocks = nn.ModuleList(Block(w) for _ in range(w.layers))
        self.head = Head(
            nn.Linear(w.width, w.width), nn.Tanh(), nn.Dropout(w.dropout), nn.Linear(w.width, w.classes)
        )

    def forward(self, input_ids, attention_mask, labels):
        x = self.embeddings(input_ids)
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None])
        return self.head(x[:, 0], labels)


class Vit(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.patches, self.blocks = (
            nn.Conv2d(3, w.width, 16, 16),
            nn.Sequential(*(Block(w) for _ in range(w.layers))),
        )
        self.first, self.positions = (nn.Parameter(0.02 * torch.randn(1, n, w.width)) for n in (1, w.length))
        self.head = Head(nn.LayerNorm(w.width), nn.Linear(w.width, w.classes))

    def forward(self, images, labels):
        x = torch.cat(
            [self.first.expand(len(images), -1, -1), self.patches(images).flatten(2).transpose(1, 2)], 1
        )
        return self.head(self.blocks(x + self.positions)[:, 0], labels)


MODELS = {"gpt": Decoder, "llama": Decoder, "bert": Bert, "vit": Vit}
