"""The layers in NumPy float64, from their definitions, and a check of a module against them."""

import math

import numpy as np

from libai.runtime import flow
from libai.utils import distributed as dist

erf = np.vectorize(math.erf)


def under(weights, prefix):
    return {
        name[len(prefix) + 1 :]: value for name, value in weights.items() if name.startswith(prefix + ".")
    }


def linear(w, x):
    return x @ w["weight"].T + w.get("bias", 0)


def layer_norm(w, x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * w["weight"] + w["bias"]


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def mlp(w, x):
    return linear(under(w, "dense_4h_to_h"), gelu(linear(under(w, "dense_h_to_4h"), x)))


def attention(w, x, heads, memory=None, mask=None, causal=False):
    def split(y, parts):
        return np.split(y.reshape(*y.shape[:2], heads, -1), parts, axis=-1)

    if memory is None:
        q, k, v = split(linear(under(w, "query_key_value"), x), 3)
    else:
        (q,), (k, v) = split(linear(under(w, "query"), x), 1), split(linear(under(w, "key_value"), memory), 2)
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -1e4)
    if causal:
        scores = np.where(np.tri(x.shape[1]), scores, -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    context = np.einsum("bhqk,bkhd->bqhd", p / p.sum(-1, keepdims=True), v)
    return linear(under(w, "dense"), context.reshape(x.shape))


def block(w, x, heads, memory=None, mask=None, causal=False, post=False):
    steps = [
        ("input_layernorm", lambda h: attention(under(w, "self_attention"), h, heads, None, mask, causal))
    ]
    last = "post_attention_layernorm"
    if memory is not None:
        steps.append((last, lambda h: attention(under(w, "cross_attention"), h, heads, memory)))
        last = "post_cross_attention_layernorm"
    for norm, branch in [*steps, (last, lambda h: mlp(under(w, "mlp"), h))]:
        normed = layer_norm(under(w, norm), x)
        x = (normed if post else x) + branch(normed)
    return x


def token_losses(logits, labels):
    picked = np.take_along_axis(logits, np.maximum(labels, 0)[..., None], -1)[..., 0]
    return np.where(labels >= 0, np.log(np.exp(logits).sum(-1)) - picked, 0)


def placed(array):
    array = np.asarray(array)
    local = flow.tensor(array.astype(np.float32) if array.dtype == np.float64 else array)
    return dist.convert_to_distributed_default_setting(local)


def check(module, reference, inputs, call=None):
    """Compare outputs, and each gradient with a central difference of `reference` along a random direction."""
    rng = np.random.default_rng(0)
    parameters = dict(module.named_parameters())
    weights = {name: rng.normal(0, 0.3, tuple(p.shape)) for name, p in parameters.items()}
    for name, parameter in parameters.items():
        parameter.detach().to_local().copy_(flow.tensor(weights[name], dtype=flow.float32))
    tensors = {name: placed(x) for name, x in inputs.items()}
    floats = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
    output, expected = (call or module)(**tensors), reference(weights, **inputs)
    np.testing.assert_allclose(dist.tton(output), expected, rtol=1e-4, atol=1e-5)

    pull = rng.normal(size=np.shape(expected))
    (output * placed(pull)).sum().backward()
    for name, tensor in {**parameters, **floats}.items():
        direction = rng.normal(size=tuple(tensor.shape))

        def moved(step, name=name, direction=direction):
            w, x = (
                {k: v + step * direction if k == name else v for k, v in d.items()} for d in (weights, inputs)
            )
            return (reference(w, **x) * pull).sum()

        slope = (moved(1e-5) - moved(-1e-5)) / 2e-5
        np.testing.assert_allclose(
            (dist.tton(tensor.grad) * direction).sum(), slope, rtol=1e-3, atol=1e-4, err_msg=name
        )
