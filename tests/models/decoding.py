"""Feed a left-padded batch through a model's cache."""

import numpy as np

from libai.models.contract import evaluation_mode
from libai.utils import distributed as dist
from tests.layers.numpy_layers import placed

IDS = np.array([[3, 4, 4, 10, 2, 6], [1, 1, 9, 3, 5, 8]])
MASK = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
STEPS = (0, 3), (3, 5), (5, 6)


def cached_scores(model):
    """[batch, step, vocabulary]: the scores after each step's last token. An encoder is given the same rows."""
    positions, scores, cache = np.maximum(MASK.cumsum(1) - 1, 0), [], None
    with evaluation_mode(model):
        encoded = model.encode(placed(IDS), placed(MASK)) if hasattr(model, "encode") else None
        for start, stop in STEPS:
            inputs = IDS[:, start:stop], positions[:, start:stop], MASK[:, :stop]
            last, cache = model.next_scores(*map(placed, inputs), cache, encoded)
            scores.append(dist.tton(last))
    return np.stack(scores, 1)
