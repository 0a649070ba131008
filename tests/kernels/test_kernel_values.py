from pathlib import Path

import numpy as np
import pytest

from libai import kernels as K
from libai.runtime import flow, kernel_status, nn
from tests.kernels import reference as R
from tests.kernels.cases import CASES, Probe, assert_close, assert_matches_numpy, read, run_eager, run_graph
from tests.ranks import run_ranks

SPLIT_RANKS = Path(__file__).with_name("split_ranks.py")


def test_the_plugin_is_under_test():
    assert "plug-in;" in kernel_status()


@pytest.fixture(scope="module")
def graph_results():
    return dict(zip(CASES, run_graph([Probe(case) for case in CASES.values()]), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, graph_results):
    case = CASES[name]
    results = run_eager(Probe(case))
    assert_matches_numpy(case, results)
    stock = run_eager(Probe(case, flow.float64))  # float64 takes the fallback, and none of our kernels
    assert_matches_numpy(case, stock)
    assert_close(results, stock)
    assert_close(graph_results[name], stock)
    for first, second in zip(results, run_eager(Probe(case)), strict=True):
        np.testing.assert_array_equal(first, second)


def test_splits_on_two_ranks():
    output = run_ranks(2, SPLIT_RANKS, "batch", "sequence", "model").stdout
    assert "splits agree. CPU kernels: LiBai's plug-in" in output


def test_fallback_on_two_ranks():
    cases = "--cases", "bias_gelu", "attention", "cross_entropy"
    output = run_ranks(2, SPLIT_RANKS, "model", *cases, env={"LIBAI_KERNELS": "stock"}).stdout
    assert "splits agree. CPU kernels: stock ops" in output


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        self.gain, self.shift, self.bias = (
            nn.Parameter(flow.Tensor(rng.normal(size=n))) for n in (24, 24, 8)
        )

    def forward(self, x, labels, first):
        rows = x.shape[0]
        qkv = K.layer_norm(x, self.gain, self.shift, 1e-5).reshape(rows, -1, 2, 12)
        y = K.attention(qkv, causal=True, dropout_p=0.3, dropout_key=K.DropoutKey(first, rows, 1))
        y = K.dropout(K.bias_gelu(y.reshape(rows, -1, 8), self.bias), 0.3, K.DropoutKey(first, rows, 2))
        return K.cross_entropy(y, labels).mean()


def test_accumulation_with_recomputation_equals_one_eager_batch():
    rng = np.random.default_rng(1)
    x, labels = flow.Tensor(rng.normal(size=(6, 5, 24))), flow.tensor(rng.integers(8, size=(6, 5)))
    eager, lazy = Block(), Block()
    eager(x, labels, flow.tensor([100])).backward()

    class Step(nn.Graph):
        def __init__(self):
            super().__init__()
            self.block = lazy
            self.block.to(nn.graph.GraphModule).activation_checkpointing = True
            self.config.set_gradient_accumulation_steps(3)
            self.add_optimizer(flow.optim.SGD(lazy.parameters(), lr=1024.0))

        def build(self, *inputs):
            loss = self.block(*inputs)
            loss.backward()
            return loss

    step = Step()
    step(x, labels, flow.tensor([100, 102, 104]))
    recomputed = [op for op in step._full_graph_proto.net.op if "Checkpointing" in op.name]
    assert {"libai_attention", "libai_dropout"} <= {op.user_conf.op_type_name for op in recomputed}
    moves = [(read(a) - read(b)) / 1024 for a, b in zip(eager.parameters(), lazy.parameters(), strict=True)]
    assert_close(moves, [read(parameter.grad) for parameter in eager.parameters()])


def test_attention_does_not_see_the_future():
    qkv = np.random.default_rng(0).normal(size=(1, 40, 2, 12)).astype("f")
    before = read(K.attention(flow.tensor(qkv), causal=True))
    qkv[:, 21:] *= 1e6
    np.testing.assert_array_equal(read(K.attention(flow.tensor(qkv), causal=True))[:, :21], before[:, :21])


def test_inputs_need_not_be_contiguous():
    x = np.random.default_rng(0).normal(size=(2, 3, 7, 6)).astype("f")
    assert_close([read(K.attention(flow.tensor(x).transpose(1, 2)))], [R.attention(x.swapaxes(1, 2))])


def test_empty_batches_give_zero_gradients():
    x, weight = flow.ones(0, 4, 2, 6, requires_grad=True), nn.Parameter(flow.ones(6))
    y = K.bias_gelu(K.layer_norm(x, weight, weight, 1e-5), weight)
    y = K.attention(K.dropout(y, 0.5, K.DropoutKey(flow.tensor([0]), 1, 0)), causal=True)
    K.cross_entropy(y, flow.zeros(0, 4, 2, dtype=flow.int64)).sum().backward()
    assert read(weight.grad).tolist() == [0] * 6


def test_a_norm_with_a_frozen_weight_still_trains_its_bias():
    bias = nn.Parameter(flow.zeros(3))
    K.layer_norm(flow.randn(4, 3), flow.ones(3), bias, 1e-5).sum().backward()
    assert read(bias.grad).tolist() == [4, 4, 4]


@pytest.mark.parametrize("dtype", [flow.float32, flow.float64])
def test_cross_entropy_of_extreme_logits_and_labels(dtype):
    rows = [[1e6, 1e6, -np.inf], [-3e4, 0, 3e4], [0, np.nan, 0], [0, 0, 0], [1, 2, 3]]
    loss = K.cross_entropy(flow.tensor(rows, dtype=dtype), flow.tensor([0, 0, 0, 3, -1], dtype=flow.int32))
    np.testing.assert_allclose(read(loss), [np.log(2), 6e4, np.nan, np.nan, 0], rtol=1e-6)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: K.attention(flow.ones(1, 2, 3, 4)), "3 does not divide 4"),
        (lambda: K.attention(flow.ones(1, 2, 1, 3), flow.ones(1, 2, 1, 3)), "both key and value"),
        (lambda: K.attention(flow.ones(1, 2, 1, 3), *flow.ones(2, 1, 2, 2, 3)), "may differ only"),
        (lambda: K.attention(flow.ones(1, 3, 1, 3), *flow.ones(2, 1, 2, 1, 3), causal=True), "as many keys"),
        (lambda: K.attention(flow.ones(1, 2, 1, 3), mask=flow.ones(1, 2)), r"mask has shape \(1, 2\)"),
        (lambda: K.attention(flow.ones(1, 2, 1, 3), dropout_p=0.1), "needs a dropout_key"),
        (lambda: K.cross_entropy(flow.ones(2, 3), flow.tensor([1])), "do not fit"),
        (lambda: K.cross_entropy(flow.ones(2, 3), flow.ones(2)), "class numbers"),
        (lambda: K.layer_norm(flow.ones(2, 3), flow.ones(2), None, 1e-5), "does not fit"),
        (lambda: K.dropout(flow.ones(3, 2), 0.1, K.DropoutKey(flow.tensor([0]), 2, 0)), "rows=2"),
        (lambda: K.dropout(flow.ones(3, 2), 1.5, K.DropoutKey(flow.tensor([0]), 3, 0)), "probability is 1.5"),
        (lambda: K.dropout(flow.ones(3, 2), 0.1, K.DropoutKey(flow.ones(1), 3, 0)), "int64"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
