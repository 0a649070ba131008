import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from libai.data import CyclicSampler, SingleRoundSampler
from libai.errors import ConfigError, DataError

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
sizes, small, seeds = st.integers(1, 70), st.integers(1, 5), st.integers(-3, 2**65)


def one_rank_order(size, count, seed, shuffle=True):
    return next(iter(CyclicSampler(range(size), count, shuffle, seed=seed)))


@seeded
@given(sizes, small, small, st.integers(0, 2100), seeds, st.booleans())
def test_any_layout_and_resume_point_gives_the_one_rank_order(size, ranks, micro, consumed, seed, shuffle):
    samplers = [CyclicSampler(range(size), micro, shuffle, consumed, r, ranks, seed) for r in range(ranks)]
    steps = itertools.islice(zip(*samplers, strict=True), 7)
    seen = [index for step in steps for batch in step for index in batch]
    assert seen == one_rank_order(size, consumed + 7 * ranks * micro, seed, shuffle)[consumed:]


@seeded
@given(st.one_of(sizes, st.sampled_from([255, 256, 257, 2049, 4097])), seeds)
def test_each_epoch_has_every_sample_once(size, seed):
    for epoch in np.reshape(one_rank_order(size, 3 * size, seed), (3, size)):
        assert sorted(epoch) == list(range(size))


def test_epochs_and_seeds_give_unrelated_orders():
    orders = [*np.reshape(one_rank_order(5000, 10_000, 0), (2, 5000)), one_rank_order(5000, 5000, 1)]
    correlations = np.corrcoef([*orders, np.roll(orders[0], 1), np.arange(5000)])
    assert np.abs(correlations - np.eye(5)).max() < 0.06  # four standard deviations


def test_a_tiny_data_set_meets_all_its_orders_equally_often():
    counts = Counter(map(tuple, np.reshape(one_rank_order(4, 4 * 4800, 0), (-1, 4))))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7  # chi-squared at p = 0.001


def test_a_huge_data_set_needs_no_table():
    batch = next(iter(CyclicSampler(range(10**15), 1000, True, consumed_samples=3 * 10**15 + 17)))
    assert len(set(batch)) == 1000
    assert 0 <= min(batch) < 10**13 and 99 * 10**13 < max(batch) < 10**15


def test_set_epoch_goes_to_its_first_sample():
    sampler = CyclicSampler(range(10), 10, True, seed=3)
    sampler.set_epoch(2)
    assert next(iter(sampler)) == one_rank_order(10, 30, 3)[20:]


@seeded
@given(sizes, small, small, st.integers(1, 90), st.booleans(), st.booleans())
def test_one_round_has_each_sample_once_in_equal_batches(size, ranks, micro, limit, shuffle, drop_last):
    real, shapes = [], set()
    for rank in range(ranks):
        sampler = SingleRoundSampler(range(size), micro, shuffle, rank, ranks, 5, drop_last)
        sampler.limit(limit)
        batches = list(sampler)
        assert len(batches) == len(sampler)
        shapes.add(tuple(map(len, batches)))
        real += sum(batches, [])[: sampler.num_real]
    kept = min(size, limit)
    kept -= kept % (micro * ranks) if drop_last else 0
    assert real == one_rank_order(size, size, 5, shuffle)[:kept]
    assert len(shapes) == 1


def test_bad_arguments_are_named():
    with pytest.raises(DataError, match="empty"):
        CyclicSampler([], 1)
    with pytest.raises(ConfigError, match="micro_batch_size=0"):
        SingleRoundSampler([1], 0)
    with pytest.raises(ConfigError, match="data_parallel_rank=2"):
        CyclicSampler([1], 1, data_parallel_rank=2, data_parallel_size=2)
