"""ResMLP-B24 on 8 x 8 patches."""

from libai.config import LazyCall
from libai.models import ResMLP

from .resmlp_12 import cfg

cfg.update(patch_size=8, embed_dim=768, depth=24, init_scale=1e-6)

model = LazyCall(ResMLP)(cfg=cfg)
