"""The base run with SGD, which shows a wrongly scaled gradient where Adam would hide it."""

import oneflow as flow

from libai.config import LazyCall
from libai.optim import get_default_optimizer_params

from .gpt import dataloader, dropout, graph, model, train  # noqa: F401

optim = LazyCall(flow.optim.SGD)(
    params=LazyCall(get_default_optimizer_params)(
        clip_grad_max_norm=None, clip_grad_norm_type=None, weight_decay_bias=0.0
    ),
    lr=0.05,
    momentum=0.9,
    weight_decay=0.01,
)
