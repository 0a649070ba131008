"""A ViT with 3 heads and 5 tokens, on mixed labels."""

from configs.common.models.vit.vit_tiny_patch16_224 import model
from tests.tiny.fields import use_fields

from .gpt_sgd import dataloader, dropout, graph, optim, train  # noqa: F401

model.cfg.update(
    img_size=4,
    patch_size=2,
    in_chans=2,
    embed_dim=12,
    depth=2,
    num_classes=3,
    drop_rate="${dropout.p}",
    attn_drop_rate="${dropout.p}",
    drop_path_rate="${dropout.p}",
)
train.evaluation.eval_metric = "cls_loss"
use_fields(dataloader, "images=image labels=mixed")
