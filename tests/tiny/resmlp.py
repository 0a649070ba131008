"""A ResMLP on 16 patches."""

from configs.common.models.resmlp.resmlp_12 import model
from tests.tiny import vision

from .vit import dataloader, dropout, graph, optim, train  # noqa: F401

model._target_ = vision.ResMLP
model.cfg.update(
    img_size=4,
    patch_size=1,
    in_chans=2,
    embed_dim=6,
    num_classes=3,
    depth=4,
    drop_rate="${dropout.p}",
    drop_path_rate="${dropout.p}",
)
