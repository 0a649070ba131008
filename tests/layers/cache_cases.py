"""Checks of the key-value cache that must hold on any layout. As a rank's script, it runs those of argv[1]."""

import json
import sys

import numpy as np

from libai.layers import AttnMaskType, KeyValueCache, MultiheadAttention
from libai.layers.kv_cache import as_cache
from libai.parallel import shards
from libai.runtime import flow, nn
from libai.utils import distributed as dist

ROWS = [3, 0, 0, 2]  # rows 3 and 0 change their data rank


def on_last_stage(values, tensor_sbp=flow.sbp.broadcast):
    placement, sbp = dist.get_layer_placement(-1), dist.get_nd_sbp([flow.sbp.split(0), tensor_sbp])
    return flow.tensor(values, placement=placement, sbp=dist.get_broadcast_sbp()).to_global(sbp=sbp)


def address(tensor):
    return shards.read_local(tensor).ctypes.data


def check_any_tensors_append_in_place_and_reorder():
    """Like latent attention's: one tensor split by heads, and one without heads that is split by positions."""
    rng, cache, layer = np.random.default_rng(0), KeyValueCache(capacity=6), nn.Identity()
    keys, latents = rng.random((4, 8, 2, 3), np.float32), rng.random((4, 8, 5), np.float32)

    def append(start):
        piece = slice(start, start + 2)
        new = (
            on_last_stage(keys[:, piece], flow.sbp.split(2)),
            on_last_stage(latents[:, piece], flow.sbp.split(1)),
        )
        return cache.append(layer, *new)

    append(0)
    before, after = append(2), append(4)
    if dist.get_rank() in after[0].placement.ranks:
        assert list(map(address, before)) == list(map(address, after))
    cache.reorder(ROWS)
    keys, latents = keys[ROWS], latents[ROWS]
    grown = append(6)
    assert grown[0].sbp == on_last_stage(keys, flow.sbp.split(2)).sbp and cache.length(layer) == 8
    for found, expected in zip(cache[layer], (keys, latents), strict=True):
        np.testing.assert_array_equal(dist.tton(found), expected)


def check_steps_equal_one_pass(cache):
    flow.manual_seed(0)
    options = dict(attn_mask_type=AttnMaskType.causal, num_key_value_heads=2, rotary_base=100.0, layer_idx=-1)
    layer, rng = MultiheadAttention(16, 4, **options), np.random.default_rng(1)
    x, bias = rng.standard_normal((4, 7, 16), np.float32), rng.standard_normal((1, 4, 7, 7), np.float32)
    mask = np.ones((4, 1, 1, 7), bool)
    mask[0, ..., 1] = mask[3, ..., 2:4] = False

    def run(start, end, cache):
        everywhere = dict(placement=dist.get_layer_placement(-1), sbp=dist.get_broadcast_sbp())
        with flow.no_grad():
            return dist.tton(
                layer(
                    on_last_stage(x[:, start:end]),
                    attention_mask=on_last_stage(mask[..., :end]),
                    position_bias=flow.tensor(bias[:, :, start:end, :end], **everywhere),
                    cache=cache,
                )
            )

    expected = run(0, 7, None)
    for start, end in (0, 2), (2, 3), (3, 6), (6, 7):
        if start == 3:
            as_cache(cache).reorder(ROWS)
            x, mask, expected = x[ROWS], mask[ROWS], expected[ROWS]
        np.testing.assert_allclose(run(start, end, cache), expected[:, start:end], atol=1e-5)


if __name__ == "__main__":
    for layout in json.loads(sys.argv[1]):
        dist.setup_dist_util(dict(layout, pipeline_num_layers=2))
        check_any_tensors_append_in_place_and_reorder()
        check_steps_equal_one_pass(KeyValueCache())
    dist.synchronize()
