"""A write through a slice or view of a global tensor reaches the tensor, as in PyTorch and NumPy."""

import numpy as np
import pytest

from libai import parallel
from libai.config import LazyCall
from libai.config.names import import_path, locate
from libai.engine import DefaultTrainer
from libai.errors import ModelError
from libai.runtime import flow, nn, views
from tests.engine.test_trainer import regression
from tests.logs import logged
from tests.runs import column


def numbers(*shape):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    return flow.tensor(values, placement=parallel.get_layer_placement(0), sbp=parallel.sbp()), values


def test_writes_in_any_order_reach_the_base_and_its_other_views():
    found = []
    with flow.no_grad():
        for x in numbers(3, 4):
            row, column, flat = x[1], x.T[2], x.reshape(-1)
            row *= 2
            column += 100
            x -= 1
            flat[::5] = 0
            found.append([x.tolist(), row.tolist(), column.tolist(), flat.tolist()])
    assert found[0] == found[1]


def test_a_write_to_an_old_view_does_not_undo_a_write_to_the_base():
    x, _ = numbers(2, 2)
    row = x[0]
    x += 10
    row *= 2
    assert x.tolist() == [[20, 22], [12, 13]]


def test_a_parameter_is_written_only_without_autograd():
    parameter = nn.Parameter(numbers(2, 2)[0])
    with pytest.raises(ModelError, match=r"flow.no_grad\(\).*y = y \+ z"):
        parameter[0].add_(1)
    parameter.data[0].fill_(5)
    parameter[1].data.mul_(2)
    with flow.no_grad():
        parameter[:, 0].add_(1)
    parameter.sum().backward()
    parameter.grad[0].zero_()
    assert parameter.tolist() == [[6, 5], [5, 6]] and parameter.grad.tolist() == [[0, 0], [1, 1]]


def test_a_write_to_the_view_of_a_temporary_leaves_what_autograd_saved():
    x = (numbers(2, 2)[0] - 1.5).requires_grad_()
    y = x.relu().view(-1)
    y -= 10  # written back, this would hide the positive outputs from the gradient of relu
    y.sum().backward()
    assert x.grad.tolist() == [[0, 0], [1, 1]]


def test_a_dead_view_does_not_keep_its_base():
    x, _ = numbers(200, 2)
    rows = [x[i].view(1, 2) for i in range(200)]
    assert len(views.links) >= 400
    del rows
    for _ in range(400):
        x.view(-1)
    assert len(views.links) <= 2


class Masking(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.linear, self.how = nn.Linear(4, 4), how

    def forward(self, x, labels):
        y = self.linear(x)
        if self.how == "in place":
            y[:, :1].mul_(0)
            y.chunk(2, dim=1)[1].add_(1)
            y.clone().mul_(3)
            y.T.contiguous().mul_(5)
        elif self.how == "detached":
            y = y * 1
            y.detach()[:, 2:].add_(1)
            y[:, :1].mul_(0)
        else:
            y = flow.cat([y[:, :1] * 0, y[:, 1:2], y[:, 2:] + 1], 1)
        return {"loss": ((y.sum(1) - labels) ** 2).mean()}


def test_a_model_that_writes_to_slices_trains_in_both_modes(tmp_path):
    losses = []
    for how, graph in ("copy", False), ("in place", False), ("in place", True), ("detached", True):
        cfg = regression(folder := tmp_path / f"{how}{graph}".replace(" ", ""), f"graph.enabled={graph}")
        cfg.model, cfg.graph.required = LazyCall(Masking)(how=how), False
        with logged() as lines:
            DefaultTrainer(cfg).train()
        assert any("eagerly" in line for line in lines) == (how == "detached")
        losses.append(column(folder))
    np.testing.assert_allclose(losses[1:], [losses[0]] * 3, rtol=1e-5)


def test_a_config_can_name_the_functions_that_are_patched():
    for function in (
        flow.reshape,
        flow.zeros_like,
        nn.functional.normalize,
        nn.init.normal_,
        flow.Tensor.normal_,
    ):
        assert locate(import_path(function)) is function
