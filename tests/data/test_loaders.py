import random
from collections import Counter

import numpy as np
import oneflow as flow
import pytest

from libai.config import LazyCall, instantiate
from libai.data import (
    CyclicSampler,
    DistTensorData,
    Instance,
    SingleRoundSampler,
    build_image_test_loader,
    build_image_train_loader,
    build_nlp_test_loader,
    build_nlp_train_loader,
    build_nlp_train_val_test_loader,
    fingerprint,
    seek,
)
from libai.data.datasets import TextDataset
from libai.data.seeding import is_deterministic
from libai.errors import ConfigError, DataError
from tests.data.toy_data import Noisy, Numbers, Ragged, pad, rows


def train(dataset, size, num_workers=0, **options):
    return build_nlp_train_loader(dataset, size, num_workers=num_workers, **options)[0]


def test_augmentation_follows_position_not_batch_size_workers_or_resume():
    whole = rows(train(Noisy(5), 12, seed=7), 1)
    assert len({value for row in whole for value in row[1:]}) == 36  # new draws in each epoch
    assert rows(train(Noisy(5), 3, num_workers=2, seed=7), 4) == whole
    resumed = train(Noisy(5), 2, seed=7)
    seek(resumed, 6)
    assert rows(resumed, 3) == whole[6:]
    assert rows(train(Noisy(5), 6, seed=7, consumed_samples=6), 1) == whole[6:]
    assert rows(train(Noisy(5), 12, seed=8), 1)[0][1:] != whole[0][1:]


def test_loading_leaves_the_callers_generators_alone():
    def draws(load):
        random.seed(1), np.random.seed(1), flow.manual_seed(1)
        before = flow.rand(1).item()
        load()
        return random.random(), np.random.rand(), flow.rand(1).item(), before

    loaded = draws(lambda: rows(train(Noisy(5), 2), 1))
    assert loaded[:2] == draws(lambda: None)[:2]
    assert loaded == draws(lambda: rows(train(Noisy(5), 3, seed=9), 1))
    assert loaded[2] != loaded[3]


def test_a_subclass_with_its_own_getitem_is_seeded_again():
    class Augmented(TextDataset):
        def __getitem__(self, index):
            return random.random()

    assert is_deterministic(object.__new__(TextDataset))
    assert not is_deterministic(object.__new__(Augmented))


def test_a_collate_fn_sees_the_whole_update():
    whole = rows(train(Ragged(9), 6, collate_fn=pad), 3)
    loader = train(Ragged(9), 2, collate_fn=pad, global_batch_size=6, num_workers=2)
    assert rows(loader, 9) == whole
    assert next(iter(loader)).length == [row[0] for row in whole[:2]]


def test_lazy_and_built_parts_mix():
    cfg = LazyCall(build_image_train_loader)(
        dataset=[LazyCall(Numbers)(size=2), Numbers(3, first=10)],
        sampler=LazyCall(CyclicSampler)(shuffle=False),
        mixup_func=LazyCall(Numbers)(size=4),
        num_workers=0,
    )
    loader, *others = instantiate(cfg, train_batch_size=3, _recursive_=False)
    assert rows(loader, 2) == [0, 1, 10, 11, 12, 0]
    assert others == [None, None] and len(loader.dataset) == 5 and len(loader.mixup_func) == 4
    data = Numbers(3)
    assert rows(train(data, 2, sampler=CyclicSampler(data, 2)), 2) == [0, 1, 2, 0]
    assert sorted(rows(train([data[0], data[2]], 2), 1)) == [0, 2]


def test_test_loaders_make_one_pass_each_time():
    loader = build_nlp_test_loader(Numbers(13), 4, num_workers=2)
    assert len(loader) == 4
    assert rows(loader) == rows(loader) == list(range(13))
    loader.batch_sampler.limit(5)
    assert rows(loader) == list(range(5))
    shuffled = rows(build_image_test_loader(Numbers(13), 4, num_workers=0))
    assert shuffled != sorted(shuffled) == list(range(13))
    assert rows(build_nlp_test_loader(Noisy(5), 2, num_workers=0)) == rows(
        build_nlp_test_loader(Noisy(5), 5, num_workers=0)
    )


class Backwards:
    def __init__(self, dataset, micro_batch_size):
        self.batches = np.arange(len(dataset))[::-1].reshape(-1, micro_batch_size).tolist()

    def __iter__(self):
        return iter(self.batches)


def test_a_foreign_sampler_is_used_and_seek_admits_that_it_cannot_move_it(caplog, monkeypatch):
    monkeypatch.setattr("libai.data.loader.logger.handlers", [caplog.handler])
    loader = train(Numbers(4), 2, sampler=LazyCall(Backwards)())
    seek(loader, 0)
    assert not caplog.text
    seek(loader, 2)
    assert "cannot skip the 2 samples" in caplog.text
    assert rows(loader) == [3, 2, 1, 0]


def test_splits_and_weights_are_honoured():
    data = [Numbers(10), Numbers(20, first=100)]
    loaders = build_nlp_train_val_test_loader(
        data, [[0.7, 0.2, 0.1], [1, 1, 0]], [3, 1], None, 4, 4, num_workers=0
    )
    epoch = Counter(rows(loaders[0], 10))
    assert len(loaders[0].dataset) == 40
    assert set(epoch) == {*range(7), *range(100, 110)}
    assert sum(epoch[i] for i in range(7)) == 30
    assert rows(loaders[1]) == [7, 8, *range(110, 120)]
    assert rows(loaders[2]) == [9]
    assert build_nlp_train_val_test_loader(data[0], [[1, 1, 0]], None, None, 4, 4)[2] is None


@pytest.mark.parametrize(
    "splits, weights, message",
    [
        ([1, 1, 1], [1], "one .train, validation, test. list"),
        ([[1, -1, 1]], [1], r"splits\[0\]"),
        ([[1, 1, 1]], [1, 2], "weights="),
        ([[0, 1, 1]], [1], "none of the 9 samples"),
    ],
)
def test_bad_splits_are_named(splits, weights, message):
    with pytest.raises((ConfigError, DataError), match=message):
        build_nlp_train_val_test_loader([Numbers(9)], splits, weights, None, 1, 1)


def field(value, **options):
    return Instance(x=DistTensorData(value, **options))


@pytest.mark.parametrize(
    "dataset, message",
    [
        (None, "missing"),
        ([], "empty"),
        ([Numbers(1), Numbers(0)], r"dataset\[1\] \(Numbers\) is empty"),
        ("my.txt", "type str, not a data set"),
        (range(2), "type int, not an Instance"),
        (Ragged(2), r"Field 'x': rows have unequal shapes: \(1,\), \(2,\)"),
        ([field(flow.tensor(1)), field(flow.tensor(1.0))], "Field 'x': rows have unequal types"),
        ([field(np.ones(1))], "Field 'x': expected a OneFlow tensor, got ndarray"),
        ([field(flow.ones(1)), field(flow.ones(1), placement_idx=-1)], "placement_idx"),
        ([Instance(a=1), Instance(b=1)], "different fields"),
    ],
)
def test_bad_data_is_named(dataset, message):
    with pytest.raises(DataError, match=message):
        rows(train(dataset, 2), 1)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(sampler=SingleRoundSampler(range(4), 3)), "micro_batch_size=3, but this loader needs 2"),
        (dict(global_batch_size=5), "global_batch_size=5"),
        (dict(shufle=True), "no option shufle"),
        (dict(num_workers=-1), "num_workers=-1"),
        (dict(collate_fn=list), "returned list"),
        (dict(collate_fn=lambda _: field(flow.ones(3)), global_batch_size=4), r"'x' the shape \(3,\)"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        rows(train(Numbers(4), 2, **options), 1)


def test_fingerprint_follows_content():
    assert fingerprint(Noisy(9)) == fingerprint(Noisy(9))
    variants = [Numbers(9), Numbers(8), Numbers(9, first=1), train([Numbers(9), Numbers(1)], 1).dataset]
    assert len(set(map(fingerprint, variants))) == 4
    named = Numbers(1)
    named.fingerprint = "v2"
    assert fingerprint(named) == "v2"


def test_instance_fields():
    sample = Instance(a=1)
    sample.b = 2
    sample.set("c", 3)
    sample.remove("a")
    assert (sample.get_fields(), len(sample), sample.c, sample.has("a")) == ({"b": 2, "c": 3}, 2, 3, False)
    with pytest.raises(AttributeError, match="no field 'a'"):
        _ = sample.a
    with pytest.raises(TypeError):
        iter(sample)
