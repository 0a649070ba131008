"""ResMLP-S12, which the other sizes inherit from."""

from omegaconf import DictConfig

from libai.config import LazyCall
from libai.models import ResMLP

cfg = dict(
    img_size=224,
    patch_size=16,
    in_chans=3,
    embed_dim=384,
    depth=12,
    drop_rate=0.0,
    drop_path_rate=0.05,
    init_scale=0.1,
    num_classes=1000,
    loss_func=None,  # cross-entropy, against class numbers or mixup's probabilities
)
cfg = DictConfig(cfg, flags={"allow_objects": True})

model = LazyCall(ResMLP)(cfg=cfg)
