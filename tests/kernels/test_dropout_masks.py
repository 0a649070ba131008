import numpy as np
import pytest

from libai import kernels as K
from libai.runtime import flow
from tests.kernels.cases import read


def kept(shape, p=0.5, first=0, stream=0, dtype=flow.float32):
    key = K.DropoutKey(flow.tensor([first]), shape[0], stream)
    return read(K.dropout(flow.ones(shape, dtype=dtype), p, key)) != 0


def assert_standard_normal(scores):
    scores = np.ravel(scores)
    assert np.abs(scores).max() < 5.5
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * scores.size)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_every_sample_line_and_column_drops_its_share(p):
    centred = (kept((128, 128, 256), p) - (1 - p)) / np.sqrt(p * (1 - p))
    assert abs(centred.sum()) < 4 * np.sqrt(centred.size)
    for axes in [(0, 1), (0, 2), (1, 2)]:
        sums = centred.sum(axes)
        assert_standard_normal(sums / np.sqrt(centred.size / sums.size))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_shift_of_stream_sample_line_or_column_is_correlated(p):
    masks = np.stack([kept((16, 32, 256), p, stream=stream) for stream in range(8)])
    centred = (masks - (1 - p)) / np.sqrt(p * (1 - p))
    correlations = np.fft.ifftn(np.abs(np.fft.fftn(centred)) ** 2).real.ravel()[1:] / np.sqrt(centred.size)
    # A shift that is its own inverse counts each pair twice, and so spreads wider; few do.
    assert_standard_normal(correlations)


def test_the_mask_follows_the_sample_not_the_micro_batch():
    whole = kept((6, 3, 20), first=2**31 - 3)
    parts = [kept((2, 3, 20), first=2**31 - 3 + start) for start in (0, 2, 4)]
    np.testing.assert_array_equal(whole, np.concatenate(parts))
    assert (whole != kept((6, 3, 20), first=2**32 - 3)).mean() > 0.4


@pytest.mark.parametrize("first, stream", [(0, 0), (2**31 - 2, 2**31 - 1), (2**61, 12345)])
def test_the_fallback_draws_the_same_mask(first, stream):
    masks = [kept((4, 9, 1001), 0.37, first, stream, dtype) for dtype in (flow.float32, flow.float64)]
    np.testing.assert_array_equal(*masks)


def test_probabilities_0_and_1():
    assert kept((4, 50), 0).all()
    assert not kept((4, 50), 1).any()
