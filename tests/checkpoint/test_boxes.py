import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from libai.checkpoint import boxes
from libai.checkpoint.manifest import Manifest
from libai.checkpoint.memory import DeviceArray, Shard
from libai.checkpoint.reader import Reader
from libai.checkpoint.store import open_store
from libai.checkpoint.writer import own_blocks, write_file
from libai.runtime import flow

SHAPES = st.lists(st.integers(1, 6), max_size=4).map(tuple)
seeded = settings(derandomize=True, max_examples=150, deadline=None)


def any_box(data, shape):
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    return tuple(slice(a, data.draw(st.integers(a + 1, size))) for a, size in zip(starts, shape, strict=True))


def any_partition(data, box):
    axes = [axis for axis, size in enumerate(boxes.shape_of(box)) if size > 1]
    if not axes or data.draw(st.integers(0, 2)) == 0 or boxes.volume(box) < 4:
        return [box]
    axis = data.draw(st.sampled_from(axes))
    cut = data.draw(st.integers(box[axis].start + 1, box[axis].stop - 1))
    first, second = (
        (*box[:axis], s, *box[axis + 1 :]) for s in (slice(box[axis].start, cut), slice(cut, box[axis].stop))
    )
    return [first, *any_partition(data, second)]


@seeded
@given(st.data(), SHAPES, st.integers(1, 50))
def test_split_gives_bounded_runs_in_memory_order(data, shape, limit):
    values, box = np.arange(np.prod(shape, dtype=int)).reshape(shape), any_box(data, shape)
    runs = [values[part].ravel() for part in boxes.split(box, limit)]
    assert max(map(len, runs)) <= limit
    np.testing.assert_array_equal(np.concatenate(runs), values[box].ravel())


@seeded
@given(st.data(), SHAPES, st.booleans())
def test_tile_agrees_with_counting(data, shape, disturb):
    parts = any_partition(data, boxes.whole(shape))
    if disturb:
        parts[0] = any_box(data, shape)
    counts = np.zeros(shape)
    for part in parts:
        counts[part] += 1
    assert boxes.tile(parts, shape) == bool(np.all(counts == 1))


def store_parts(store, values, parts, chunk_bytes):
    manifest = Manifest()
    for rank, part in enumerate(parts):
        shards = [Shard("x", "F32", values.shape, part, values[(*part, ...)])]
        manifest.absorb(write_file(store, f"{rank}", shards, own_blocks(shards, chunk_bytes), chunk_bytes))
    return manifest


@seeded
@given(st.data(), SHAPES, st.integers(8, 200))
def test_any_box_is_read_back_from_any_partition(data, shape, chunk_bytes):
    store, values = open_store("memory://resharding"), np.random.default_rng(0).random(shape, np.float32)
    manifest = store_parts(store, values, any_partition(data, boxes.whole(shape)), chunk_bytes)
    box = any_box(data, shape)
    target = Shard("x", "F32", shape, box, np.zeros(boxes.shape_of(box), np.float32))
    Reader(store, manifest, [target]).fill()
    np.testing.assert_array_equal(target.array, values[box])


@pytest.mark.parametrize("shape", [(), (5, 7)])
def test_tensors_outside_host_memory_move_chunk_by_chunk(tmp_path, shape):
    store, values = open_store(str(tmp_path)), np.random.default_rng(0).random(shape, np.float32)
    source, target = (
        Shard("x", "F32", shape, boxes.whole(shape), DeviceArray(flow.tensor(start)))
        for start in (values, np.zeros_like(values))
    )
    Reader(store, write_file(store, "f", [source], own_blocks([source], 16), 16), [target]).fill()
    np.testing.assert_array_equal(target.array.local.numpy(), values)
