"""The one table that picks a kernel by op, device and type.

A function of `libai.kernels` checks its arguments and then asks `choose` for a kernel. If the table has none,
the function computes the result from ordinary OneFlow ops, which work on every device and type. To speed up
an op on some device or type, write a function with the same arguments as the op's other kernels and add a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from libai.kernels import bfloat16, compiled, cuda_attention, cuda_masks, half_products, low_rank, many, stock
from libai.runtime import flow, plugin

Kernel = Callable[..., Any]


class Row(NamedTuple):
    op: str
    device: str  # "cpu" or "cuda"
    dtypes: tuple[Any, ...]
    kernel: Kernel
    needs_plugin: bool = False


_FLOAT32 = (flow.float32,)
_BFLOAT16 = (flow.bfloat16,)
_HALVES = (flow.float16, flow.bfloat16)
_FLOATS = (*_HALVES, flow.float32, flow.float64)

# Where two rows fit, the earlier one wins.
ROWS = (
    Row("adam_update", "cpu", _FLOAT32, many.adam_update, needs_plugin=True),
    Row("adam_update", "cuda", _FLOAT32, stock.adam_update),
    Row("adapted_product", "cpu", _FLOAT32, low_rank.adapted_product, needs_plugin=True),
    Row("advance_momentum", "cpu", _FLOAT32, compiled.advance_momentum, needs_plugin=True),
    Row("attention", "cpu", _FLOAT32 + _BFLOAT16, compiled.attention, needs_plugin=True),
    Row("attention", "cuda", (*_HALVES, flow.float32), cuda_attention.attention),
    Row("bias_dropout_add", "cpu", _FLOAT32, compiled.bias_dropout_add, needs_plugin=True),
    Row("bias_dropout_add", "cuda", _FLOATS, cuda_masks.bias_dropout_add),
    Row("bias_gelu", "cpu", _FLOAT32, stock.bias_gelu, needs_plugin=True),
    Row("bias_gelu", "cuda", _FLOATS, stock.bias_gelu),
    Row("cross_entropy", "cpu", _FLOAT32, compiled.cross_entropy, needs_plugin=True),
    Row("dropout", "cpu", _FLOAT32 + _BFLOAT16, compiled.dropout, needs_plugin=True),
    Row("dropout", "cuda", _FLOATS, cuda_masks.dropout),
    Row("grouped_outer", "cpu", _FLOAT32, compiled.grouped_outer, needs_plugin=True),
    Row("grouped_product", "cpu", _FLOAT32, compiled.grouped_product, needs_plugin=True),
    Row("head_cross_entropy", "cpu", _FLOAT32, compiled.head_cross_entropy, needs_plugin=True),
    Row("in_half_precision", "cuda", _FLOATS, half_products.narrowed),
    Row("layer_norm", "cpu", _FLOAT32, stock.layer_norm, needs_plugin=True),
    Row("layer_norm", "cuda", _FLOATS, stock.layer_norm),
    Row("mix_rows", "cpu", _FLOAT32, compiled.mix_rows, needs_plugin=True),
    Row("narrow_bias_add", "cpu", _BFLOAT16, bfloat16.bias_add, needs_plugin=True),
    Row("narrow_bias_gelu", "cpu", _BFLOAT16, bfloat16.bias_gelu, needs_plugin=True),
    Row("norm_parts", "cuda", _FLOAT32, stock.norm_parts, needs_plugin=True),
    Row("orthogonalize", "cpu", _FLOAT32, compiled.orthogonalize, needs_plugin=True),
    Row("overwrite", "cuda", _FLOATS, stock.overwrite, needs_plugin=True),
    Row("rms_norm", "cpu", _FLOAT32, compiled.rms_norm, needs_plugin=True),
    Row("rms_norm", "cuda", _FLOATS, stock.rms_norm),
    Row("rotary", "cpu", _FLOAT32 + _BFLOAT16, compiled.rotary, needs_plugin=True),
    Row("row_dots", "cpu", _FLOAT32, compiled.row_dots, needs_plugin=True),
    Row("store", "cpu", _FLOAT32, compiled.store, needs_plugin=True),
    Row("sum_of_squares", "cpu", _FLOAT32, compiled.sum_of_squares, needs_plugin=True),
    Row("summable_across_ranks", "cpu", _HALVES, stock.in_float32),
    Row("sums_of_squares", "cpu", _FLOAT32, many.sums_of_squares, needs_plugin=True),
    Row("swiglu", "cpu", _FLOAT32 + _BFLOAT16, compiled.swiglu, needs_plugin=True),
    Row("swiglu_gradients", "cpu", _FLOAT32 + _BFLOAT16, compiled.swiglu_gradients, needs_plugin=True),
    Row("write_positions", "cpu", _FLOAT32, compiled.write_positions, needs_plugin=True),
)

# The key has `is_cuda` and not the device's name, which costs several times as much to read from a tensor.
_KERNELS = {
    (row.op, row.device == "cuda", dtype): row.kernel
    for row in reversed(ROWS)
    if plugin is not None or not row.needs_plugin
    for dtype in row.dtypes
}


def choose(op: str, x: flow.Tensor, *others: flow.Tensor | None) -> Kernel | None:
    """The kernel for `op` on the device and type of `x`, provided that it takes the types of `others` too."""
    on_cuda = x.is_cuda
    kernel = _KERNELS.get((op, on_cuda, x.dtype))
    for other in others:
        if other is not None and _KERNELS.get((op, on_cuda, other.dtype)) is not kernel:
            return None
    return kernel
