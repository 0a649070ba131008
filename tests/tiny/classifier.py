"""A linear classifier of plain OneFlow layers, and its data."""

import numpy as np
import oneflow as flow

from libai import layers
from libai.data import DistTensorData, Instance


class Points(flow.utils.data.Dataset):
    def __init__(self, size=16):
        rng = np.random.default_rng(0)
        self.x, self.y = rng.normal(size=(size, 4)).astype(np.float32), rng.integers(3, size=size)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        labels = DistTensorData(flow.tensor(self.y[index]), placement_idx=-1)
        return Instance(x=DistTensorData(flow.tensor(self.x[index])), labels=labels)


class Classifier(flow.nn.Module):
    def __init__(self, hidden_layers=4):
        super().__init__()
        self.norms = flow.nn.ModuleList([layers.RMSLayerNorm(4, layer_idx=i) for i in range(hidden_layers)])
        self.linear = flow.nn.Linear(4, 3)

    def forward(self, x, labels, name=None):
        for norm in self.norms:
            x = norm(x)
        scores = self.linear(x)
        loss = flow.nn.functional.cross_entropy(scores, labels)
        return {"loss": loss} if self.training else {"loss": loss, "prediction_scores": scores}
