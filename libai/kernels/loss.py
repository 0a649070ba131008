"""Cross-entropy on logits that may be split on the vocabulary."""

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
    loss = _from_stock_ops(logits, labels)
    return loss.to_global(sbp=_token_sbp(logits)) if logits.is_global else loss


def _token_sbp(logits: flow.Tensor) -> list[flow.sbp.sbp]:
    """The layout of a value per token: that of the logits, whole where they split the vocabulary."""
    splits = [flow.sbp.split(axis) for axis in range(logits.ndim - 1)]
    return [sbp if sbp in splits else flow.sbp.broadcast for sbp in logits.sbp]


def _from_stock_ops(logits: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    classes = logits.shape[-1]
    # The stock op aborts the process on a label outside the vocabulary.
    safe = labels.clamp(0, classes - 1).reshape(-1)
    loss = flow._C.sparse_softmax_cross_entropy(logits.reshape(-1, classes), safe).reshape(labels.shape)
    known = (labels < classes).to(loss.dtype)
    return loss * ((labels >= 0).to(loss.dtype) * known / known)  # 0 / 0 beyond the vocabulary
