"""Initialisers that draw only a rank's own shard."""

import math
from typing import Any

from libai.layers.initializers import InitMethod, Normal


def init_method_normal(sigma: float, mean: float = 0.0) -> InitMethod:
    return Normal(sigma, mean)


def scaled_init_method_normal(sigma: float, num_layers: int, mean: float = 0.0) -> InitMethod:
    """For the projections onto the residual stream, of which each layer has two."""
    return Normal(sigma / math.sqrt(2 * num_layers), mean)


def block_init_methods(sigma: float, num_layers: int, scaled: bool = True) -> dict[str, Any]:
    """The two initialisers that a `TransformerLayer` takes, as keywords."""
    output = scaled_init_method_normal(sigma, num_layers) if scaled and num_layers else None
    return dict(init_method=init_method_normal(sigma), output_layer_init_method=output)
