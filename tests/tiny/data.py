"""Small seeded data sets."""

import numpy as np
import oneflow as flow

from libai.data import DistTensorData, Instance


class Tokens(flow.utils.data.Dataset):
    """Rows that count upwards with noise. Each scores another number of labels, so a mean of means shows."""

    deterministic = True

    def __init__(self, size=32, length=8, vocab_size=65, first=0):
        self.size, self.length, self.vocab_size, self.first = size, length, vocab_size, first

    def __len__(self):
        return self.size

    def row(self, index):
        rng = np.random.default_rng(self.first + index)
        tokens = (
            rng.integers(self.vocab_size) + np.cumsum(rng.integers(1, 3, self.length + 1))
        ) % self.vocab_size
        labels = tokens[1:].copy()
        labels[: rng.integers(self.length)] = -100
        return tokens[:-1], labels

    def __getitem__(self, index):
        input_ids, labels = (flow.tensor(x) for x in self.row(index))
        return Instance(input_ids=DistTensorData(input_ids), labels=DistTensorData(labels, placement_idx=-1))
