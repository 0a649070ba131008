"""Initialisers that draw only a rank's own shard."""

import math

from libai.layers.initializers import InitMethod, Normal


def init_method_normal(sigma: float, mean: float = 0.0) -> InitMethod:
    return Normal(sigma, mean)


def scaled_init_method_normal(sigma: float, num_layers: int, mean: float = 0.0) -> InitMethod:
    """For the projections onto the residual stream, of which each layer has two."""
    return Normal(sigma / math.sqrt(2 * num_layers), mean)
