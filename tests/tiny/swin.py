"""A Swin with a shifted block, and 3 heads in its first stage."""

from configs.common.models.swin.swin_tiny_patch4_window7_224 import model
from tests.tiny import vision

from .vit import dataloader, dropout, graph, optim, train  # noqa: F401

model._target_ = vision.Swin
model.cfg.update(
    img_size=4,
    patch_size=1,
    in_chans=2,
    embed_dim=6,
    num_classes=3,
    depths=[3, 1],
    num_heads=[3, 2],
    window_size=2,
    ape=True,
    attn_drop_rate="${dropout.p}",
    drop_rate="${dropout.p}",
    drop_path_rate="${dropout.p}",
)
