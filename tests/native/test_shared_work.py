"""Threads take work from each other, as their speeds happen to be. The results must not show it."""

import subprocess
import sys

import numpy as np

from libai.runtime import flow
from tests.kernels.cases import read
from tests.ranks import launch_env

PRODUCTS = """
import sys
import numpy as np
from libai.runtime import flow
from libai.kernels.grouped import grouped_outer, grouped_product

rng, counts = np.random.default_rng(0), np.array([700, 0, 3, 297])
x, w = rng.normal(size=(1000, 900)).astype("f"), rng.normal(size=(4, 530, 900)).astype("f")
rows, stack, outer = flow.tensor(x), flow.tensor(w), flow.empty(w.shape)
repeats = []
for _ in range(4):
    y = grouped_product(rows, stack, counts, transposed=True)
    grouped_outer(y, rows, counts, outer)
    results = y, outer, rows @ stack[0].T, y @ stack[1], flow.matmul(y, rows, transpose_a=True)
    repeats.append(np.concatenate([each.numpy().ravel() for each in results]))
np.testing.assert_allclose(results[2].numpy(), x.astype("d") @ w[0].T, atol=1e-3)
np.save(sys.argv[1], repeats)
"""


def test_products_have_the_same_bits_on_threads_that_crowd_the_cores(tmp_path):
    for threads in 1, 11:
        command = sys.executable, "-c", PRODUCTS, tmp_path / str(threads)
        subprocess.run(command, env=launch_env({"OMP_NUM_THREADS": threads}), check=True)
    assert np.array_equal(np.load(tmp_path / "1.npy"), np.load(tmp_path / "11.npy"))


def test_large_copies_and_fills_reach_the_last_byte():
    values = np.random.default_rng(0).integers(1, 100, size=1_000_003).astype("int8")
    x = flow.tensor(values)
    assert np.array_equal(read(x.clone()), values)
    x[1:-1].zero_()
    assert np.flatnonzero(read(x)).tolist() == [0, len(values) - 1]


def test_a_large_copy_may_overlap_its_source():
    """As when a queue of features moves along by a batch."""
    script = """
import numpy as np
from libai.runtime import flow

values = np.arange(2_000_000, dtype="f").reshape(-1, 100)
x = flow.tensor(values)
for to, source in 3 * [(slice(3, None), slice(-3)), (slice(-700), slice(700, None))]:
    x[to].copy_(x[source])
    values[to] = values[source]
    assert np.array_equal(x.numpy(), values)
"""
    subprocess.run([sys.executable, "-c", script], env=launch_env({"OMP_NUM_THREADS": 3}), check=True)
