"""A SwinV2 whose first map is padded to fit its windows."""

from configs.common.models.swinv2.swinv2_tiny_patch4_window8_256 import model
from tests.tiny import vision

from .vit import dataloader, dropout, graph, optim, train  # noqa: F401

model._target_ = vision.SwinV2
model.cfg.update(
    img_size=4,
    patch_size=1,
    in_chans=2,
    embed_dim=6,
    num_classes=3,
    depths=[2, 2],
    num_heads=[3, 2],
    window_size=3,
    attn_drop_rate="${dropout.p}",
    drop_rate="${dropout.p}",
    drop_path_rate="${dropout.p}",
)
