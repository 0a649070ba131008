"""Our GPT's training step in PyTorch: torch_gpt.py STEPS BATCH LAYERS WIDTH HEADS LENGTH VOCABULARY"""

import json
import os
import sys
import time

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.attention_norm = heads, nn.LayerNorm(width)
        self.query_key_value, self.dense = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        packed = self.query_key_value(self.attention_norm(x)).unflatten(-1, (self.heads, -1))
        context = functional.scaled_dot_product_attention(
            *packed.transpose(1, 2).chunk(3, -1), is_causal=True
        )
        x = x + self.dense(context.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Embeddings(nn.Module):
    def __init__(self, vocabulary, length, width):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))

    def forward(self, ids):
        return self.tokens(ids) + self.positions


def parts(layers, width, heads, length, vocabulary):
    """The embeddings, the blocks and the head, which is not tied yet."""
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))
    return Embeddings(vocabulary, length, width), [Block(width, heads) for _ in range(layers)], head


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def timed(steps, step):
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return json.dumps(seconds)


def main(steps, batch, layers, width, heads, length, vocabulary):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    embeddings, blocks, head = parts(layers, width, heads, length, vocabulary)
    head[1].weight = embeddings.tokens.weight
    model = nn.Sequential(embeddings, *blocks, head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        tokens = torch.randint(vocabulary, (batch, length + 1))
        loss_of(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    print(timed(steps, step))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
