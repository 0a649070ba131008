"""Swin-Tiny with windows of 7 x 7, on images of 224 x 224, which the other sizes inherit from."""

from omegaconf import DictConfig

from libai.config import LazyCall
from libai.models import SwinTransformer

cfg = dict(
    img_size=224,
    patch_size=4,
    in_chans=3,
    num_classes=1000,
    embed_dim=96,
    depths=[2, 2, 6, 2],
    num_heads=[3, 6, 12, 24],
    window_size=7,
    mlp_ratio=4.0,
    qkv_bias=True,
    qk_scale=None,
    drop_rate=0.0,
    attn_drop_rate=0.0,
    drop_path_rate=0.2,
    ape=False,
    patch_norm=True,
    loss_func=None,  # cross-entropy, against class numbers or mixup's probabilities
    layernorm_eps=1e-5,
    activation="gelu",
)
cfg = DictConfig(cfg, flags={"allow_objects": True})

model = LazyCall(SwinTransformer)(cfg=cfg)
