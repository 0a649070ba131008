"""T5's attention bias, which depends on how far a key is from its query."""

import math

from libai.errors import ConfigError
from libai.kernels.ops import arange
from libai.layers.initializers import InitMethod, xavier_normal
from libai.layers.parameters import create_parameter
from libai.parallel import sharding
from libai.runtime import flow, nn, private


class RelativePositionBias(nn.Module):
    """A learned score for each head and each bucket of distances between query and key.

    Near distances have a bucket each, and farther ones share buckets that grow wider.

    Args:
        max_distance: all distances from this one on share the last bucket.
        bidirectional: half of the buckets are for the keys that follow the query.
        init_method: fills the table [num_buckets, num_heads].
        layer_idx: chooses the pipeline stage that holds the table.

    Shapes:
        It is called with the numbers of queries and keys, and returns [1, num_heads, queries, keys].
    """

    def __init__(
        self,
        num_buckets: int,
        num_heads: int,
        max_distance: int = 128,
        bidirectional: bool = True,
        init_method: InitMethod = xavier_normal,
        *,
        layer_idx: int = 0,
    ) -> None:
        super().__init__()
        self.per_direction = num_buckets // 2 if bidirectional else num_buckets
        if not 1 <= self.per_direction // 2 < max_distance:
            raise ConfigError(
                f"A relative bias needs at least 4 buckets and a largest distance above half their number, not "
                f"{num_buckets} buckets and a distance of {max_distance}. T5 has 32 and 128."
            )
        self.max_distance, self.bidirectional, self.layer_idx = max_distance, bidirectional, layer_idx
        self.weight = create_parameter((num_buckets, num_heads), init_method, layer_idx)

    def _buckets(self, offsets: flow.Tensor) -> flow.Tensor:
        near, count = self.per_direction // 2, self.per_direction
        distance = flow.abs(offsets if self.bidirectional else flow.clamp(offsets, max=0))
        growth = flow.log(flow.clamp(distance, min=near).to(flow.float64) / near)
        # The small addend keeps a distance that lies exactly on a boundary out of the bucket below.
        far = growth * ((count - near) / math.log(self.max_distance / near)) + 1e-9
        buckets = flow.clamp(flow.clamp(distance, max=near) + far.to(flow.int64), max=count - 1)
        return buckets + (offsets > 0).to(flow.int64) * count if self.bidirectional else buckets

    def forward(self, queries: int, keys: int, layer_idx: int | None = None) -> flow.Tensor:
        """[1, heads, queries, keys], with the last query at the last key, on the stage of `layer_idx`."""
        # The table lives on one stage and is sent to the others, because it is far smaller than the bias.
        table = sharding.to_stage(self.weight, self.layer_idx if layer_idx is None else layer_idx)
        table = sharding.gather_weight(table)
        offsets = arange(keys, table).reshape(1, keys) - arange(queries, table).reshape(queries, 1)
        bias = private.gather(table, self._buckets(offsets - (keys - queries)), axis=0)
        return bias.permute(2, 0, 1).unsqueeze(0)
