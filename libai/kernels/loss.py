"""Cross-entropy on logits that may be split on the vocabulary."""

from libai.kernels.ops import op, split_like, use_plugin
from libai.runtime import flow


def cross_entropy(logits: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    """The loss of each token: `logits` is [..., vocabulary] and `labels` is [...].

    A negative label gives no loss and no gradient. A label beyond the vocabulary gives NaN.
    """
    if tuple(logits.shape)[:-1] != tuple(labels.shape):
        raise ValueError(f"labels of shape {tuple(labels.shape)} do not fit logits of {tuple(logits.shape)}")
    if labels.is_floating_point():
        raise ValueError(f"labels are class numbers, so they cannot be {labels.dtype}")
    if labels.dtype != flow.int64:
        labels = labels.to(flow.int64)
    if use_plugin(logits):
        return _from_plugin(logits, labels)
    return split_like(_from_stock_ops(logits, labels), logits, range(labels.ndim))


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
