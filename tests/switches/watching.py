"""Trains a tiny GPT that notes what happens inside its blocks, using only what a user's code can see."""

import json
import math
import os

from libai.config import LazyConfig
from libai.engine import DefaultTrainer
from libai.models import GPTForPreTraining
from libai.runtime import flow, nn
from tests.runs import GPT

# Events go to a file, because a model that appended to a list would rightly not be run as a graph.
JOURNAL = os.memfd_create("events")


def local_shape(x):
    """The shape of a rank's shard of `x`. It also works while a graph is traced, where there are no values."""
    shape = list(x.shape)
    for sbp, ranks in zip(x.sbp, x.placement.ranks.shape, strict=True):
        for axis in range(x.ndim):
            if sbp == flow.sbp.split(axis):
                shape[axis] //= ranks
    return shape


def share_held(tensors):
    """The share of the tensors' elements that this rank holds."""
    return sum(x.to_local().numel() for x in tensors) / sum(math.prod(x.shape) for x in tensors)


class Watch(nn.Module):
    """Wraps the norm in the middle of a block, and notes each forward ("F") and backward ("B") pass."""

    def __init__(self, norm, layer, first_weight):
        super().__init__()
        self.norm, self.layer, self.first_weight = norm, layer, first_weight

    def forward(self, x):
        y = self.norm(x)
        seen = dict(layer=self.layer, lazy=y.is_lazy, training=self.training, shard=local_shape(y))
        seen["ranks"] = y.placement.ranks.flatten().tolist()
        self.note("F", seen)
        if y.requires_grad and not y.is_lazy:
            y.register_hook(lambda gradient: self.note("B", seen))
        return y

    def note(self, kind, seen):
        gradient = None if seen["lazy"] else self.first_weight().grad
        event = dict(seen, kind=kind, gradient_share=None if gradient is None else share_held([gradient]))
        os.write(JOURNAL, json.dumps(event).encode() + b"\n")


class WatchedGPT(GPTForPreTraining):
    def __init__(self, cfg):
        super().__init__(cfg)
        for layer, block in enumerate(self.GPT_model.transformer.layers):
            first = block.self_attention.query_key_value
            block.post_attention_layernorm = Watch(
                block.post_attention_layernorm, layer, lambda first=first: first.weight
            )


def config(folder, *options):
    """One eager update of one layer on 8 rows of 8 tokens of width 32, unless `options` say otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    cfg = LazyConfig.load(GPT)
    cfg.model._target_ = WatchedGPT
    small = "model.cfg.hidden_layers=1", "train.train_iter=1", "graph.enabled=False"
    return LazyConfig.apply_overrides(cfg, [f"train.output_dir={folder}", *small, *options])


def watch(folder, *options):
    """Train, and return the trainer and the events."""
    start = os.fstat(JOURNAL).st_size
    trainer = DefaultTrainer(config(folder, *options))
    trainer.train()
    return trainer, list(map(json.loads, os.pread(JOURNAL, 1 << 24, start).splitlines()))
