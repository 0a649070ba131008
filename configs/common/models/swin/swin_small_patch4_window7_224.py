"""Swin-Small with windows of 7 x 7, on images of 224 x 224."""

from libai.config import LazyCall
from libai.models import SwinTransformer

from .swin_tiny_patch4_window7_224 import cfg

cfg.update(depths=[2, 2, 18, 2], drop_path_rate=0.3)

model = LazyCall(SwinTransformer)(cfg=cfg)
