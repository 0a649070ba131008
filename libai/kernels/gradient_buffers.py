"""Write a graph's result into memory that eager code reads, without a copy on the way out."""

from libai.kernels.ops import op, use_plugin
from libai.runtime import flow


def stores_partial_sums(like: flow.Tensor) -> bool:
    """Whether a buffer for such tensors may be `partial_sum`. No stock op writes to one."""
    return use_plugin(like)


def store(buffer: flow.Tensor, value: flow.Tensor, scale: float) -> None:
    """While a graph is traced: set `buffer`, a variable of that graph, to `value * scale`.

    Call `clear_for_store(buffer)` before each run.
    """
    value = value.to_global(sbp=buffer.sbp)
    if use_plugin(buffer):
        op("libai_store", "buffer value", "", scale=scale)(buffer, value)
    else:
        step = flow.stateful_op("sgd_update").Input("model").Input("model_diff").Build()
        flow._C.dispatch_sgd_update(step, (buffer, value), learning_rate=-scale)


def clear_for_store(buffer: flow.Tensor) -> None:
    if not use_plugin(buffer) and flow.env.get_rank() in buffer.placement.ranks:  # the fallback can only add
        buffer.to_local().zero_()
