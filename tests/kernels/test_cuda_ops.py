"""OneFlow's CUDA-only ops on a CPU. split_ranks.py runs the same cases on split tensors."""

import numpy as np
import pytest

import libai.layers  # noqa: F401 - it supplies the dropout
from libai.runtime import flow, nn
from tests.kernels import reference as R
from tests.kernels.cases import Probe, assert_close, assert_matches_numpy, read, run_eager, run_graph
from tests.kernels.cuda_op_cases import CUDA_CASES

X = np.random.default_rng(0).normal(size=(4, 2, 20, 20)).astype("f")
# Each gives its result after dropout and before it.
DROPPING = {
    "bias": lambda x, **options: (flow._C.fused_bias_add_dropout(x, flow.ones(20), axis=3, **options), x + 1),
    "mask": lambda x, **options: flow._C.fused_scale_mask_softmax_dropout(x, x > 0, **options),
    "bias and mask": lambda x, **options: flow._C.fused_bias_add_scale_mask_softmax_dropout(
        x, x, x > 0, **options
    ),
    "tril": lambda x, **options: flow._C.fused_scale_tril_softmax_mask_scale(
        x, diagonal=0, tril_scale_value=1.0, **options
    ),
}


@pytest.fixture(scope="module")
def graph_results():
    return dict(zip(CUDA_CASES, run_graph([Probe(case) for case in CUDA_CASES.values()]), strict=True))


@pytest.mark.parametrize("name", CUDA_CASES)
def test_values_and_gradients(name, graph_results):
    case = CUDA_CASES[name]
    for results in run_eager(Probe(case)), run_eager(Probe(case, flow.float64)), graph_results[name]:
        assert_matches_numpy(case, results)


@pytest.mark.parametrize("name", DROPPING)
def test_dropout_zeroes_a_share_and_scales_the_rest(name):
    flow.manual_seed(0)
    x, upstream = flow.tensor(X, requires_grad=True), flow.tensor(X[::-1].copy())
    after, before = DROPPING[name](x, p=0.25)
    factors = (read(after) != 0) / np.float32(0.75)
    assert (factors == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert_close([read(after)], [read(before) * factors])
    (after * upstream).sum().backward()
    again = flow.tensor(X, requires_grad=True)
    (DROPPING[name](again, p=0.0)[0] * upstream * flow.tensor(factors, dtype=flow.float32)).sum().backward()
    assert_close([read(x.grad)], [read(again.grad)])
    assert not read(DROPPING[name](x, p=1.0)[0]).any()


def test_a_generator_draws_the_mask_outside_a_step():
    def drawn(seed):
        generator = flow.Generator()
        generator.manual_seed(seed)
        return read(DROPPING["bias"](flow.tensor(X), generator=generator)[0]).tolist()

    assert drawn(1) == drawn(1) != drawn(2)


def test_oneflows_rms_norm_module_runs_also_in_half_precision():
    norm = nn.RMSNorm(20, eps=1e-5)
    assert_close([read(norm(flow.tensor(X)))], [R.rms_norm(X, 1)])
    half = (X * 300).astype(np.float16)  # whose squares overflow
    np.testing.assert_allclose(read(norm(flow.tensor(half))), R.rms_norm(half.astype("d"), 1), rtol=1e-3)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: flow._C.rms_norm(x, None, (3,)), r"x has shape \(2, 3, 4\)"),
        (lambda x: flow._C.rms_norm(x, flow.ones(1), (4,)), r"weight has \(1,\)"),
        (lambda x: flow._C.fused_self_attention(x, 2), "head_size is 2"),
        (lambda x: flow._C.fused_fast_gelu_mul(x, flow.ones(4)), "equal shapes"),
        (lambda x: flow._C.fused_scale_mask_softmax(x, flow.ones(3, 1) > 0), "last axes"),
    ],
)
def test_shapes_that_the_cuda_ops_refuse_are_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(flow.ones(2, 3, 4))
