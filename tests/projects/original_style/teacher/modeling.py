"""A ViT that learns to agree with a slow average of itself, and made-up images for it."""

import numpy as np
import oneflow as flow
from oneflow import nn

from libai.data.structures import DistTensorData, Instance
from libai.layers import Linear
from libai.models import vision_transformer


class Noise(flow.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, idx):
        pixels = np.random.default_rng(idx).standard_normal((3, 8, 8), np.float32)
        return Instance(images=DistTensorData(flow.tensor(pixels)))


class Encoder(vision_transformer.VisionTransformer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = Linear(kwargs["embed_dim"], 4, layer_idx=-1)
        self.apply(self._init_weights)


class StudentAndTeacher(nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher
        for parameter in teacher.parameters():
            parameter.requires_grad = False

    def forward(self, images, momentum):
        with flow.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                slow.data = slow.data * momentum + fast.data * (1 - momentum)
            target = self.teacher(images)["prediction_scores"]
        return {"agreement_loss": ((self.student(images)["prediction_scores"] - target) ** 2).mean()}
