"""A stack of linear layers and its made-up data: each position's label is its largest input feature."""

import numpy as np

from libai.data import DistTensorData, Instance
from libai.layers import ParallelCrossEntropyLoss
from libai.pipeline import LayerDesc, PipelineLayer, SplitBWLinear
from libai.runtime import flow


def mean_cross_entropy(scores: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    return ParallelCrossEntropyLoss()(scores, labels).mean()


def build_model(width: int, depth: int, **pipeline: object) -> PipelineLayer:
    layers = [LayerDesc(SplitBWLinear, width, width) for _ in range(depth)]
    return PipelineLayer(layers=layers, loss_fn=mean_cross_entropy, **pipeline)


class LargestFeature(flow.utils.data.Dataset):
    def __init__(self, size: int, positions: int, width: int) -> None:
        self.size, self.shape = size, (positions, width)

    def __len__(self) -> int:
        return self.size

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.random.default_rng(index).standard_normal(self.shape, np.float32)
        return inputs, inputs.argmax(-1)

    def __getitem__(self, index: int) -> Instance:
        inputs, labels = map(flow.tensor, self.row(index))
        return Instance(inputs=DistTensorData(inputs), labels=DistTensorData(labels, placement_idx=-1))
