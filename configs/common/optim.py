"""AdamW with clipping, and no weight decay on norms and biases."""

from libai.config import LazyCall
from libai.optim import get_default_optimizer_params
from libai.runtime import flow

optim = LazyCall(flow.optim.AdamW)(
    # The trainer supplies the model.
    params=LazyCall(get_default_optimizer_params)(
        clip_grad_max_norm=1.0,
        clip_grad_norm_type=2.0,
        weight_decay_norm=0.0,
        weight_decay_bias=0.0,
    ),
    lr=1e-4,
    weight_decay=0.01,
    betas=(0.9, 0.999),
    eps=1e-8,
    do_bias_correction=True,
)
