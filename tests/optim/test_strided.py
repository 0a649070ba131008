"""A weight or a state that is a transpose or a slice is updated like a contiguous one."""

import contextlib

import numpy as np
import pytest

from libai.kernels.adam import adam_scaling_gradients
from libai.runtime import flow, nn
from tests.optim.runs import STOCK

VALUES = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
VIEWS = {
    "transpose": lambda x: x.detach().t().contiguous().t(),
    "slice": lambda x: flow.cat([x, x], dim=1).detach()[:, :2],
}
CASES = [(name, options, contextlib.nullcontext) for name, options in STOCK.items()]
CASES += [("SGD", {}, contextlib.nullcontext), ("AdamW", {}, lambda: adam_scaling_gradients(0.5))]


def trained(name, options, around, weight_view=flow.clone, state_view=flow.clone):
    memory = weight_view(flow.tensor(VALUES))
    weight = nn.Parameter(memory)
    optimizer = getattr(flow.optim, name)([weight], lr=0.1, **options)
    for _ in range(3):
        (weight * weight).sum().backward()
        with around():
            optimizer.step()
        optimizer.zero_grad()
        state = optimizer.state[weight]
        state.update({key: state_view(x) for key, x in state.items() if isinstance(x, flow.Tensor)})
    np.testing.assert_array_equal(memory.numpy(), weight.numpy())  # the weight is still that view
    return weight.numpy()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_strided_tensor_is_updated(case, view):
    assert not nn.Parameter(view(flow.tensor(VALUES))).is_contiguous()
    expected = trained(*case)
    assert (expected < VALUES).all()
    np.testing.assert_allclose(trained(*case, weight_view=view), expected, rtol=1e-6)
    np.testing.assert_allclose(trained(*case, state_view=view), expected, rtol=1e-6)
