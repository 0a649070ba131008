"""Cross-entropy on logits that may be split on the vocabulary."""

from libai.kernels.basic import bias_add
from libai.kernels.ops import as_int64, op, split_like, use_plugin
from libai.runtime import flow


def cross_entropy(logits: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    """The loss of each token: `logits` is [..., vocabulary] and `labels` is [...].

    A negative label gives no loss and no gradient. A label beyond the vocabulary gives NaN.
    """
    labels = _checked(labels, logits, "logits")
    if use_plugin(logits):
        return _from_plugin(logits, labels)
    return split_like(_from_stock_ops(logits, labels), logits, range(labels.ndim))


def head_cross_entropy(
    x: flow.Tensor, weight: flow.Tensor, bias: flow.Tensor | None, labels: flow.Tensor
) -> flow.Tensor:
    """`cross_entropy(x @ weight.T + bias, labels)`, without those logits. `weight` is whole on each rank.

    The gradients of the sum of the losses are computed at once, while each chunk of logits is at hand. The
    backward pass only scales them, unless the scored tokens turn out to weigh differently.
    """
    labels, inputs = _checked(labels, x, "x"), (x, weight) if bias is None else (x, weight, bias)
    if tuple(weight.shape)[1:] != (x.shape[-1],) or bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"x, weight and bias do not fit: {[tuple(t.shape) for t in inputs]}")
    if not all(map(use_plugin, inputs)):
        return cross_entropy(bias_add(flow.matmul(x, weight, transpose_b=True), bias), labels)
    names = ["x", "weight", "bias"][: len(inputs)]
    arguments = " ".join([*names, "labels"])
    if not (flow.is_grad_enabled() and any(t.requires_grad for t in inputs)):
        return op("libai_head_loss", arguments, "loss")(*inputs, labels)[0]
    gradients, of_sum = (" ".join(prefix + name for name in names) for prefix in ("d", "unit_d"))
    loss, *kept = op("libai_head_loss", arguments, f"loss {gradients}")(*inputs, labels)
    backward = op("libai_head_loss_grad", f"dloss {arguments} {of_sum}", gradients)
    return backward.as_gradient(loss, inputs, kept=(*inputs, labels, *kept))


def _checked(labels: flow.Tensor, rows: flow.Tensor, name: str) -> flow.Tensor:
    if tuple(rows.shape)[:-1] != tuple(labels.shape):
        raise ValueError(f"labels of shape {tuple(labels.shape)} do not fit {name} of {tuple(rows.shape)}")
    if labels.is_floating_point():
        raise ValueError(f"labels are class numbers, so they cannot be {labels.dtype}")
    return as_int64(labels)


def _from_plugin(logits: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    # Each piece of the vocabulary fills its own slot, so only three numbers a token and piece are exchanged.
    slots = int(logits.placement.ranks.size) if logits.is_global else 1
    (summaries,) = op("libai_summarise_logits", "logits labels", "summaries", slots=slots)(logits, labels)
    if slots > 1 and flow.sbp.partial_sum in summaries.sbp:
        summaries = split_like(summaries, summaries, range(labels.ndim))
    finish = op("libai_cross_entropy", "summaries labels", "loss normalisers", classes=logits.shape[-1])
    loss, normalisers = finish(summaries, labels)
    backward = op("libai_cross_entropy_grad", "dloss logits labels normalisers", "dlogits")
    return backward.as_gradient(loss, (logits,), kept=(logits, labels, normalisers))


def _from_stock_ops(logits: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    classes = logits.shape[-1]
    # The stock op aborts the process on a label outside the vocabulary.
    safe = labels.clamp(0, classes - 1).reshape(-1)
    loss = flow._C.sparse_softmax_cross_entropy(logits.reshape(-1, classes), safe).reshape(labels.shape)
    known = (labels < classes).to(loss.dtype)
    return loss * ((labels >= 0).to(loss.dtype) * known / known)  # 0 / 0 beyond the vocabulary
