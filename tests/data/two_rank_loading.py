"""Run on two ranks: each layout must give the batches of one rank."""

import itertools

import oneflow as flow

from libai.data import DistTensorData, build_nlp_test_loader, build_nlp_train_loader
from libai.utils import distributed as dist
from tests.data.toy_data import Noisy, Ragged, pad


def whole_batches(loader, count=None):
    batches = []
    for batch in itertools.islice(loader, count):
        batch.x.to_global()
        batches.append(batch.x.tensor.numpy().tolist())
    return batches


def read(micro, workers):
    noisy = build_nlp_train_loader(Noisy(7), micro, num_workers=workers, seed=3, consumed_samples=4)[0]
    padded = build_nlp_train_loader(Ragged(9), micro, num_workers=0, collate_fn=pad, global_batch_size=8)[0]
    return whole_batches(noisy, 3), whole_batches(padded, 4)


dist.setup_dist_util(dict(tensor_parallel_size=2))
expected = read(4, 0)
columns = DistTensorData(flow.arange(8).reshape(2, 4), ["split_0", "split_1"])
columns.to_global()
assert columns.tensor.to_local().shape == (2, 2)
assert columns.tensor.numpy().tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]

dist.setup_dist_util(dict(data_parallel_size=2))
assert read(2, 1) == expected
test = whole_batches(build_nlp_test_loader(Ragged(5), 2, num_workers=0, collate_fn=pad))
assert [[row[0] for row in batch] for batch in test] == [[1, 2, 4, 5], [3, 1]]
assert [{len(row) for row in batch} for batch in test] == [{5}, {3}]

dist.setup_dist_util(dict(pipeline_parallel_size=2, pipeline_num_layers=2))
if dist.get_rank() == 1:  # alone, which would hang if to_global communicated
    labels = next(iter(build_nlp_train_loader(Noisy(7), 4, num_workers=0, seed=3, consumed_samples=4)[0])).x
    labels.to_global()
    assert labels.tensor.placement.ranks.tolist() == [1]
    assert labels.tensor.to_local().numpy().tolist() == expected[0][0]
print(f"rank {dist.get_rank()} agrees", flush=True)
