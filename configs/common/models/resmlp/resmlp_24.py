"""ResMLP-S24."""

from libai.config import LazyCall
from libai.models import ResMLP

from .resmlp_12 import cfg

cfg.update(depth=24, init_scale=1e-5)

model = LazyCall(ResMLP)(cfg=cfg)
