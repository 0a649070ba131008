"""ViT-Small on 32 x 32 patches."""

from libai.config import LazyCall
from libai.models import VisionTransformer

from .vit_tiny_patch16_224 import cfg

cfg.update(patch_size=32, embed_dim=384, num_heads=6)

model = LazyCall(VisionTransformer)(cfg=cfg)
