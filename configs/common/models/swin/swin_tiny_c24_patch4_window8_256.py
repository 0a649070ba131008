"""Swin-Tiny with windows of 8 x 8, on images of 256 x 256, and 24 features in each head."""

from libai.config import LazyCall
from libai.models import SwinTransformer

from .swin_tiny_patch4_window7_224 import cfg

cfg.update(img_size=256, window_size=8, num_heads=[4, 8, 16, 32])

model = LazyCall(SwinTransformer)(cfg=cfg)
