"""Small data sets for the loader tests."""

import itertools
import random

import numpy as np
import oneflow as flow

from libai.data import DistTensorData, Instance


class Numbers:
    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return Instance(x=DistTensorData(flow.tensor(self.first + range(self.size)[index])))


class Noisy(Numbers):
    def __getitem__(self, index):
        row = [index, random.random(), np.random.rand(), flow.rand(1).item()]
        return Instance(x=DistTensorData(flow.tensor(row, dtype=flow.float64), placement_idx=-1))


class Ragged(Numbers):
    def __getitem__(self, index):
        return Instance(x=DistTensorData(flow.tensor([index + 1] * (index + 1))))


def pad(samples):
    rows = [sample.x.tensor.tolist() for sample in samples]
    width = max(map(len, rows))
    filler = -np.random.randint(1000)
    padded = [row + [filler] * (width - len(row)) for row in rows]
    return Instance(x=DistTensorData(flow.tensor(padded)), length=[len(row) for row in rows])


def rows(loader, batches=None):
    return [row for batch in itertools.islice(loader, batches) for row in batch.x.tensor.numpy().tolist()]
