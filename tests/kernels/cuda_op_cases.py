"""Calls of OneFlow's CUDA-only ops, beside their mathematics in NumPy."""

import numpy as np

from libai.runtime import flow
from tests.kernels import reference as R
from tests.kernels.cases import Case

SCORES = 3, 2, 5, 7
MASK = np.random.default_rng(0).random((3, 1, 5, 7)) < 0.6
MASK[..., 3] = True
EMPTY_ROW = MASK & (np.arange(5) > 0)[:, None]  # the first query may attend to nothing
BY_BATCH_OR_HEAD = dict(batch=(0, 0), model=(1, 1))
WITH_MASK = dict(batch=(0, 0, 0), model=(1, None, 1))


def numpy_self_attention(x):
    query, key, value = np.moveaxis(x.reshape(5, 4, 2, 3, 4), 3, 0)
    return np.einsum("qbhd,kbhd,kbhe->bhqe", 0.3 * query, key, value)


def numpy_tril(x, diagonal, fill, scale):
    return np.where(np.tri(*x.shape[-2:], diagonal), x * scale, fill)


CUDA_CASES = {
    "C.rms_norm": Case(
        lambda x, w: flow._C.rms_norm(x, w, (9,), 1e-5),
        R.rms_norm,
        [(3, 5, 9), (9,)],
        splits=dict(batch=(0, None, 0), model=(2, 0, None)),
    ),
    "C.rms_norm_2_axes": Case(
        lambda x: flow._C.rms_norm(x=x * 1e-3, normalized_shape=[5, 9]),
        lambda x: x * 1e-3 / np.sqrt(((x * 1e-3) ** 2).mean((1, 2), keepdims=True) + 1e-6),
        [(3, 5, 9)],
        splits=dict(batch=(0, 0)),
    ),
    "C.self_attention": Case(
        lambda x: flow.matmul(*flow._C.fused_self_attention(x, head_size=4, alpha=0.3)),
        numpy_self_attention,
        [(5, 4, 24)],
        splits=dict(batch=(1, 0), model=(2, 1)),
    ),
    "C.bias_add_dropout": Case(
        lambda x, b: flow._C.fused_bias_add_dropout(x, b, p=0.0, axis=-2),
        lambda x, b: x + b[:, None],
        [(3, 5, 9), (5,)],
        splits=dict(batch=(0, None, 0), model=(1, 0, 1)),
    ),
    "C.fast_gelu_mul": Case(
        lambda x, y: flow._C.fused_fast_gelu_mul(x * 2, y),
        lambda x, y: R.tanh_gelu(x * 2) * y,
        [(3, 5, 9)] * 2,
        splits=dict(batch=(0, 0, 0), model=(2, 2, 2)),
    ),
    "C.mask_softmax": Case(
        lambda x, mask: flow._C.fused_scale_mask_softmax(x, mask, fill_value=-1e4, scale=2.0),
        lambda x, mask: R.softmax(np.where(mask, x * 2, -1e4)),
        [SCORES],
        [EMPTY_ROW],
        WITH_MASK,
    ),
    "C.mask_softmax_defaults": Case(
        lambda x, mask: flow._C.fused_scale_mask_softmax(x, mask),
        lambda x, mask: R.softmax(np.where(mask, x, 0)),
        [SCORES],
        [MASK[0, 0]],
        dict(batch=(0, None, 0), model=(3, None, None)),
    ),
    "C.mask_softmax_dropout": Case(
        lambda x, mask: flow._C.fused_scale_mask_softmax_dropout(x, mask, fill_value=-np.inf, training=False)[
            0
        ],
        lambda x, mask: R.softmax(np.where(mask, x, -np.inf)),
        [SCORES],
        [MASK],
        WITH_MASK,
    ),
    "C.bias_mask_softmax": Case(
        lambda x, bias, mask: flow._C.fused_bias_add_scale_mask_softmax_dropout(
            x, bias, mask, fill_value=-3.0, scale=0.5, p=0.0
        )[0],
        lambda x, bias, mask: R.softmax(np.where(mask, (x + bias) * 0.5, -3)),
        [SCORES, (1, 2, 5, 7)],
        [MASK],
        dict(batch=(0, None, 0, 0), model=(1, 1, None, 1)),
    ),
    "C.scale_tril": Case(
        lambda x: flow._C.fused_scale_tril(x, -1, 4, 0.5),
        lambda x: numpy_tril(x, -1, 4, 0.5),
        [SCORES],
        splits=dict(BY_BATCH_OR_HEAD, sequence=(2, 2)),
    ),
    "C.tril_softmax": Case(
        lambda x: flow._C.fused_scale_tril_softmax_mask_scale(
            x, p=0.0, diagonal=2, tril_scale_value=2.0, tril_fill_value=-1e4
        )[0],
        lambda x: R.softmax(numpy_tril(x, 2, -1e4, 2)),
        [SCORES],
        splits=BY_BATCH_OR_HEAD,
    ),
}
