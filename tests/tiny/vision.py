"""Swin, SwinV2 and ResMLP with weights large enough that every part of a block shows in the loss."""

from libai import models
from libai.layers.class_loss import class_loss
from libai.layers.initializers import Normal


class Lively:
    def __init__(self, cfg):
        super().__init__(cfg)
        for name, parameter in self.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith(("weight", "alpha"))
            Normal(0.03 if "cpb_mlp" in name else 0.2, float(is_gain))(parameter)

    def forward(self, images, labels):
        scores = self.forward_head(self.forward_features(images))
        return {"cls_loss": class_loss(scores, labels)}


class Swin(Lively, models.SwinTransformer):
    pass


class SwinV2(Lively, models.SwinTransformerV2):
    pass


class ResMLP(Lively, models.ResMLP):
    pass
