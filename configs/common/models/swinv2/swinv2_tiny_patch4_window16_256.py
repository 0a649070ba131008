"""SwinV2-Tiny with windows of 16 x 16, on images of 256 x 256."""

from libai.config import LazyCall
from libai.models import SwinTransformerV2

from .swinv2_tiny_patch4_window8_256 import cfg

cfg.update(window_size=16)

model = LazyCall(SwinTransformerV2)(cfg=cfg)
