"""The experts' gradients become `grad` without a copy, and behave as if they had been copied."""

import numpy as np

from libai import layers, parallel
from libai.kernels import meters
from libai.runtime import flow
from tests.kernels.cases import assert_close, read


def layer_and_loss():
    layer = layers.MixtureOfExperts(8, 6, 4, layers.SoftmaxRouter(8, 4, 2))
    layer.router.requires_grad_(False)
    x = flow.randn(2, 9, 8, placement=parallel.get_layer_placement(0), sbp=parallel.sbp())
    return layer, layer(x).sum()


def test_no_copy_is_made_and_later_gradients_are_added():
    (layer, loss), ran = layer_and_loss(), {}
    with meters.timing(ran):
        loss.backward(retain_graph=True)
    assert "libai_grouped_outer" in ran and "identity" not in ran  # which is OneFlow's op for a copy
    once = [read(stack.grad) for stack in layer.experts.parameters()]
    loss.backward()
    assert_close([read(stack.grad) for stack in layer.experts.parameters()], [2 * each for each in once])


def test_a_gradient_that_a_hook_keeps_stays_as_it_was():
    (layer, loss), kept = layer_and_loss(), []
    layer.experts.up.register_hook(kept.append)
    loss.backward(retain_graph=True)
    once = read(layer.experts.up.grad)
    loss.backward()
    np.testing.assert_array_equal(read(kept[0]), once)


def test_a_clone_of_what_autograd_grad_returns_is_a_copy():
    layer, loss = layer_and_loss()
    (gradient,) = flow.autograd.grad(loss, [layer.experts.up])
    before = read(gradient).copy()
    gradient.clone().mul_(2)
    assert before.any()
    np.testing.assert_array_equal(read(gradient), before)
