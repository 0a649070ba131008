"""ViT-Large on 16 x 16 patches."""

from libai.config import LazyCall
from libai.models import VisionTransformer

from .vit_tiny_patch16_224 import cfg

cfg.update(patch_size=16, embed_dim=1024, depth=24, num_heads=16)

model = LazyCall(VisionTransformer)(cfg=cfg)
