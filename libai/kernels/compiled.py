"""Kernels for the table that call the C++ plug-in's own ops, and tie each op to its gradient op.

Their arguments have been checked by the function of the same name in `libai.kernels`. The ops are defined in
`libai/native/csrc/*_ops.h`.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from libai.kernels.ops import count_shards, repeat_heads, split_like
from libai.runtime import flow, plugin, private
from libai.utils.logger import log_first_n

Tensors = tuple[flow.Tensor, ...]


class Op:
    """An op of the plug-in, with its attributes fixed. `inputs` and `outputs` are names separated by spaces."""

    def __init__(self, name: str, inputs: str, outputs: str, **attributes: Any) -> None:
        assert plugin is not None
        self._plugin, self._name, self._output_count = plugin, name, len(outputs.split())
        self._built = private.build_op(name, inputs.split(), outputs.split(), attributes)

    def __call__(self, *inputs: flow.Tensor) -> Tensors:
        return self._plugin.libai_run(self._built, _checked(inputs), self._output_count)

    def as_gradient(
        self,
        output: flow.Tensor,
        inputs: Tensors,
        kept: Tensors,
        passed: int = 0,
        composed: Callable[..., Tensors] | None = None,
        also_kept: Tensors = (),
    ) -> flow.Tensor:
        """Returns `output`, whose backward pass is now `gradients of inputs = self(output's gradient, *kept)`.

        The first `passed` inputs are left out of that call: they get the output's gradient unchanged.
        An op has no gradient itself. So a backward pass with `create_graph=True` instead calls
        `composed(output's gradient, *kept, *also_kept)`, which gives the same from ops that have one.
        """
        if not flow.is_grad_enabled():
            return output
        tensors = _checked((output,)), _checked(inputs), _checked((*kept, *also_kept))

        def with_graph(*arguments: flow.Tensor) -> Tensors:
            if composed is not None:
                return _checked(tuple(composed(*arguments)))
            _warn_of_first_order(self._name)
            return self(*arguments)

        return self._plugin.libai_set_gradient(self._built, *tensors, passed, len(kept), with_graph)[0]


op = functools.lru_cache(maxsize=4096)(Op)


def _warn_of_first_order(name: str) -> None:
    message = (
        f"create_graph=True goes through the kernel {name}, which has no gradient itself. Gradients of gradients "
        "therefore lack all terms that pass through it. Write that part of the model with OneFlow's own ops."
    )
    log_first_n(logging.WARNING, message, key="message")


def summed_rows(x: flow.Tensor) -> flow.Tensor:
    """The gradient of a bias, given that of the sum."""
    return x.sum(list(range(x.ndim - 1))) if x.ndim > 1 else x


def _checked(tensors: Tensors) -> Tensors:
    for tensor in tensors:
        if not isinstance(tensor, flow.Tensor):  # the C++ code would read any object as a tensor, and crash
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    return tensors


class Mask(NamedTuple):
    """A dropout mask as the ops take it: the number of the first sample as an input, the rest as attributes."""

    first_sample: flow.Tensor
    settings: Mapping[str, float]


class Scoring(NamedTuple):
    """The arguments of `kernels.attention` that turn products into scores. 0 stands for no window, or no cap."""

    causal: bool
    scale: float
    window: int
    softcap: float


def rms_norm(x: flow.Tensor, weight: flow.Tensor, eps: float) -> flow.Tensor:
    y, inverse = op("libai_rms_norm", "x weight", "y inverse", epsilon=float(eps))(x, weight)
    backward = op("libai_rms_norm_grad", "dy x weight inverse", "dx dweight")
    return backward.as_gradient(y, (x, weight), kept=(x, weight, inverse))


_SWIGLU_GRAD = "libai_swiglu_grad", "dy gate up", "dgate dup"


def swiglu(gate: flow.Tensor, up: flow.Tensor) -> flow.Tensor:
    (y,) = op("libai_swiglu", "gate up", "y")(gate, up)
    return op(*_SWIGLU_GRAD).as_gradient(y, (gate, up), kept=(gate, up))


def swiglu_gradients(dy: flow.Tensor, gate: flow.Tensor, up: flow.Tensor) -> Tensors:
    return op(*_SWIGLU_GRAD)(dy, gate, up)


def rotary(
    x: flow.Tensor, positions: flow.Tensor | None, rates: tuple[float, ...], scale: float, interleaved: bool
) -> flow.Tensor:
    names, kept = ("x", ()) if positions is None else ("x positions", (positions,))
    turn, turn_back = _rotations(names, rates, scale, interleaved)
    return turn_back.as_gradient(turn(x, *kept)[0], (x,), kept)


@functools.lru_cache(maxsize=256)
def _rotations(names: str, rates: tuple[float, ...], scale: float, interleaved: bool) -> list[Op]:
    both_ways = rates, tuple(-rate for rate in rates)
    return [
        Op("libai_rotary", names, "y", rates=way, scale=scale, interleaved=interleaved) for way in both_ways
    ]


def grouped_product(
    x: flow.Tensor, weight: flow.Tensor, counts: flow.Tensor, transposed: bool, narrow: bool = False
) -> flow.Tensor:
    return op("libai_grouped_product", "x weight counts", "y", transposed=transposed, narrow=narrow)(
        x, weight, counts
    )[0]


def grouped_outer(dy: flow.Tensor, x: flow.Tensor, counts: flow.Tensor, out: flow.Tensor) -> None:
    op("libai_grouped_outer", "dy x counts y", "")(dy, x, counts, out)


def mix_rows(x: flow.Tensor, index: flow.Tensor, weights: flow.Tensor | None) -> flow.Tensor:
    names, inputs = ("x index", (x, index)) if weights is None else ("x index weights", (x, index, weights))
    return op("libai_mix_rows", names, "y")(*inputs)[0]


def row_dots(x: flow.Tensor, index: flow.Tensor, dy: flow.Tensor) -> flow.Tensor:
    return op("libai_row_dots", "x index dy", "y")(x, index, dy)[0]


def sum_of_squares(x: flow.Tensor) -> flow.Tensor:
    return op("square_sum", "x", "y")(x)[0]


def store(buffer: flow.Tensor, value: flow.Tensor, scale: float, start: int) -> None:
    op("libai_store", "buffer value", "", scale=scale, start=start, fills=buffer.shape == value.shape)(
        buffer, value
    )


def advance_momentum(
    momentum: flow.Tensor, gradient: flow.Tensor, keep: float, nesterov: bool
) -> flow.Tensor:
    advance = op("libai_momentum", "momentum gradient", "ahead" if nesterov else "", keep=float(keep))
    ahead = advance(momentum, gradient)
    return ahead[0] if nesterov else momentum


def orthogonalize(
    x: flow.Tensor, steps: int, polynomial: tuple[float, ...], least_norm: float
) -> flow.Tensor:
    return op("libai_orthogonalize", "x", "y", steps=steps, polynomial=polynomial, least_norm=least_norm)(x)[
        0
    ]


def write_positions(buffer: flow.Tensor, x: flow.Tensor, start: flow.Tensor) -> None:
    op("libai_write_positions", "buffer x start", "")(buffer, x, start)


def dropout(x: flow.Tensor, mask: Mask) -> flow.Tensor:
    run = op("libai_dropout", "x first_sample", "y", **mask.settings)  # the op is its own gradient
    (y,) = run(x, mask.first_sample)
    return run.as_gradient(y, (x,), (mask.first_sample,), composed=lambda dy, _: (dropout(dy, mask),))


def bias_dropout_add(
    x: flow.Tensor, bias: flow.Tensor | None, residual: flow.Tensor, mask: Mask | None
) -> flow.Tensor:
    biases = () if bias is None else (bias,)
    names, gradients, kept = " bias" * len(biases), " dbias" * len(biases), biases
    settings: Mapping[str, float] = {}
    if mask is not None:
        names, gradients, kept = names + " first_sample", "dx" + gradients, (*biases, mask.first_sample)
        settings = mask.settings
    (y,) = op("libai_dropout", "x residual" + names, "y", **settings)(x, residual, *kept)
    backward = op("libai_dropout_grad", "x" + names, gradients, **settings)
    has_bias = bias is not None

    def composed(dy: flow.Tensor, *_: flow.Tensor) -> Tensors:
        dx = dy if mask is None else dropout(dy, mask)
        return (dx,) * (mask is not None) + ((summed_rows(dx),) if has_bias else ())

    # The residual always gets the output's gradient unchanged. So does x, if nothing is dropped.
    return backward.as_gradient(y, (residual, x, *biases), kept, 2 if mask is None else 1, composed)


def attention(
    inputs: Tensors,
    bias: flow.Tensor | None,
    mask: flow.Tensor | None,
    segments: flow.Tensor | None,
    scoring: Scoring,
    dropped: Mask | None,
) -> flow.Tensor:
    """`inputs` are query, key and value, or one tensor that holds all three. Their heads may be two axes."""
    query, groups = inputs[0], inputs[-1].shape[-2]
    # With grouped keys, OneFlow must not choose a split that parts query heads from their group's keys.
    split_heads = groups == query.shape[-2]
    if not split_heads and (shards := count_shards(query, query.ndim - 2)) > 1:
        split_heads = True
        if groups % shards:
            inputs = (query, *(repeat_heads(x, query) for x in inputs[1:]))
    names = "query" if len(inputs) == 1 else "query key value"
    settings: dict[str, float] = dict(scoring._asdict(), split_heads=split_heads)
    if bias is not None:
        names, inputs = names + " bias", (*inputs, bias)
    gradients = " ".join(f"d{name}" for name in names.split())
    arguments = inputs
    for name, tensor in ("mask", mask), ("segments", segments):
        if tensor is not None:
            names += f" {name}"
            arguments += (tensor,)
    if dropped is not None:
        names += " first_sample"
        arguments += (dropped.first_sample,)
        settings.update(dropped.settings)
    (out,) = op("libai_attention", names, "out", **settings)(*arguments)
    backward = op("libai_attention_grad", "dout " + names, gradients, **settings)
    return backward.as_gradient(out, inputs, kept=arguments)


def cross_entropy(logits: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    loss, normalisers = _loss_and_normalisers(logits, labels)
    backward = op("libai_cross_entropy_grad", "dloss logits labels normalisers", "dlogits")
    return backward.as_gradient(loss, (logits,), kept=(logits, labels, normalisers))


def _loss_and_normalisers(logits: flow.Tensor, labels: flow.Tensor) -> Tensors:
    # Each shard of the vocabulary summarises its logits in a slot of its own, so ranks exchange only three
    # numbers for each token and shard.
    slots = int(logits.placement.ranks.size) if logits.is_global else 1
    (summaries,) = op("libai_summarise_logits", "logits labels", "summaries", slots=slots)(logits, labels)
    if slots > 1 and flow.sbp.partial_sum in summaries.sbp:
        summaries = split_like(summaries, summaries, range(labels.ndim))
    finish = op("libai_cross_entropy", "summaries labels", "loss normalisers", classes=logits.shape[-1])
    return finish(summaries, labels)


def head_cross_entropy(
    x: flow.Tensor,
    weight: flow.Tensor,
    bias: flow.Tensor | None,
    labels: flow.Tensor,
    rounded: flow.Tensor | None = None,
) -> flow.Tensor:
    """Between the passes, this holds either the logits or the finished gradients, whichever is smaller.

    A split vocabulary always holds its logits, since no gradient is known until the ranks have exchanged their sums.
    Given `rounded`, the weight in bfloat16, the products are in that type.
    """
    given = {"x": x, "weight": weight, **({} if bias is None else {"bias": bias}), "labels": labels}
    trained = {
        name: tensor for name, tensor in given.items() if tensor.requires_grad and flow.is_grad_enabled()
    }
    given["weight"] = weight if rounded is None else rounded
    tokens = labels.numel() / math.prod(count_shards(x, axis) for axis in range(labels.ndim))
    keeps_logits = count_shards(weight, 0) > 1 or ("weight" in trained and tokens < x.shape[-1])
    return (_head_keeping_logits if keeps_logits else _head_keeping_gradients)(given, trained)


def _prefixed(prefix: str, names: Iterable[str]) -> str:
    return " ".join(prefix + name for name in names)


def _head_keeping_logits(given: dict[str, flow.Tensor], trained: dict[str, flow.Tensor]) -> flow.Tensor:
    names, arguments = " ".join(given), tuple(given.values())
    (logits,) = op("libai_head_logits", names, "logits")(*arguments)
    loss, normalisers = _loss_and_normalisers(logits, given["labels"])
    if not trained:
        return loss
    backward = op("libai_head_logits_grad", f"dloss {names} logits normalisers", _prefixed("d", trained))
    return backward.as_gradient(loss, tuple(trained.values()), (*arguments, logits, normalisers))


def _head_keeping_gradients(given: dict[str, flow.Tensor], trained: dict[str, flow.Tensor]) -> flow.Tensor:
    """The forward op also computes the gradients of the sum of the losses, while it has each chunk of logits.

    The backward op then only scales those gradients, unless the scored tokens turn out to weigh differently.
    """
    names, arguments, inputs = " ".join(given), tuple(given.values()), tuple(trained.values())
    score = op("libai_head_loss", names, f"loss {_prefixed('d', trained)}")
    loss, *of_sum = score(*arguments)
    if not trained:
        return loss
    scaling = "libai_head_loss_grad", f"dloss {names} {_prefixed('unit_d', trained)}"
    if loss.is_lazy or "weight" not in trained:
        return op(*scaling, _prefixed("d", trained)).as_gradient(loss, inputs, kept=(*arguments, *of_sum))

    # A scaled copy would be as large as the table, so eager mode scales the gradients where they lie.
    pending, by_token = [*arguments, loss], loss.sbp if loss.is_global else None

    def forward(ctx: Any, *_: flow.Tensor) -> flow.Tensor:
        *kept, result = pending
        pending.clear()  # this function lives as long as the loss, and must not keep it or its inputs alive
        ctx.save_for_backward(*kept)
        return result

    def backward(ctx: Any, dloss: flow.Tensor) -> Tensors:
        if flow.is_grad_enabled():
            _warn_of_first_order(scaling[0])
        # After `retain_graph`, the first backward pass has given the gradients away.
        gradients, kept = tuple(of_sum) or score(*ctx.saved_tensors)[1:], (dloss, *ctx.saved_tensors)
        of_sum.clear()
        if by_token is None:
            op(*scaling, "")(*kept, *gradients)
            return gradients
        # Given global tensors, OneFlow might choose another split, and then write to a copy.
        whole = [flow.sbp.broadcast] * len(by_token)
        sbps = [whole if name in ("weight", "bias") else by_token for name in ["dloss", *names.split()]]
        own = [tensor.to_global(sbp=sbp).to_local() for tensor, sbp in zip(kept, sbps, strict=True)]
        if flow.env.get_rank() in dloss.placement.ranks:
            op(*scaling, "")(*own, *(gradient.to_local() for gradient in gradients))
        return gradients

    return private.apply_function("libai_head_loss", forward, backward, *inputs)
