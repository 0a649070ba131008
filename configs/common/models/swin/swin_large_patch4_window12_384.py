"""Swin-Large with windows of 12 x 12, on images of 384 x 384."""

from libai.config import LazyCall
from libai.models import SwinTransformer

from .swin_tiny_patch4_window7_224 import cfg

cfg.update(img_size=384, window_size=12, embed_dim=192, depths=[2, 2, 18, 2], num_heads=[6, 12, 24, 48])

model = LazyCall(SwinTransformer)(cfg=cfg)
