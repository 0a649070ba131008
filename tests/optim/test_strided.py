"""A weight or a state that is a transpose or a slice is updated like a contiguous one."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest

from libai.kernels.adam import adam_scaling_gradients
from libai.runtime import flow, nn
from tests.cuda import stand_in
from tests.optim.runs import STOCK
from tests.ranks import launch_env

VALUES = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
VIEWS = {
    "transpose": lambda x: x.detach().t().contiguous().t(),
    "slice": lambda x: flow.cat([x, x], dim=1).detach()[:, :2],
}
CASES = [(name, options, contextlib.nullcontext) for name, options in STOCK.items()]
CASES += [("SGD", {}, contextlib.nullcontext), ("AdamW", {}, lambda: adam_scaling_gradients(0.5))]


def trained(name, options, around, weight_view=flow.clone, state_view=flow.clone, fused=False):
    memory = weight_view(flow.tensor(VALUES))
    weight = nn.Parameter(memory)
    optimizer = getattr(flow.optim, name)([weight], lr=0.1, **options)
    if fused:  # the constructor refuses this on a CPU, where LiBai has a version of Adam's op
        optimizer.param_groups[0]["fused"] = True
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


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("strided", ["weight_view", "state_view"])
def test_fused_adam_updates_a_strided_tensor(strided, view):
    case = "AdamW", STOCK["AdamW"], contextlib.nullcontext
    np.testing.assert_allclose(trained(*case, fused=True, **{strided: view}), trained(*case), rtol=1e-5)


FUSED_ON_A_GPU = """
from libai.runtime import flow, nn
from tests.cuda import stand_in

def work_of(action):
    with stand_in.counting() as counts:
        action()
    return counts["launches"] + counts["copies_on_device"]

def step_of(name, options, make):
    weight = nn.Parameter(make())
    optimizer = getattr(flow.optim, name)([weight], lr=0.1, fused=True, **options)
    weight.grad = plain()
    optimizer.step()
    state = optimizer.state[weight]
    state.update({key: make() for key in state if isinstance(state[key], flow.Tensor)})
    assert optimizer.param_groups[0]["fused"]
    return work_of(optimizer.step)

plain, strided = lambda: flow.ones(3, 2, device="cuda"), lambda: flow.ones(2, 3, device="cuda").t()
x = strided()
there, there_and_back = work_of(x.contiguous), work_of(lambda: x.copy_(x.contiguous()))
assert there_and_back > there > 0
for name, options, written in ("SGD", {}, 1), ("SGD", {"momentum": 0.9}, 2), ("AdamW", {}, 3):
    extra = step_of(name, options, strided) - step_of(name, options, plain)
    assert extra == written * there_and_back, (name, options, extra, there, there_and_back)
"""


def test_fused_updates_on_a_gpu_write_each_strided_tensor_back():
    """The stand-in computes nothing, so this counts the copies."""
    subprocess.run([sys.executable, "-c", FUSED_ON_A_GPU], env=launch_env(stand_in.environment()), check=True)
