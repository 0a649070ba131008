"""ViT-Gigantic on 14 x 14 patches."""

from libai.config import LazyCall
from libai.models import VisionTransformer

from .vit_tiny_patch16_224 import cfg

cfg.update(patch_size=14, embed_dim=1664, depth=48, num_heads=16, mlp_ratio=64 / 13)

model = LazyCall(VisionTransformer)(cfg=cfg)
