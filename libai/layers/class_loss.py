"""A classifier's loss, for each form that its labels come in."""

from libai.errors import DataError
from libai.layers.cross_entropy import cross_entropy, token_mean
from libai.runtime import flow, nn


def _beside(labels: flow.Tensor, scores: flow.Tensor) -> flow.Tensor:
    return (labels.to_global(placement=scores.placement) if labels.is_global else labels).to(scores.dtype)


def _soft_cross_entropy(scores: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    if labels.shape != scores.shape:
        raise DataError(
            f"The labels are {labels.dtype} of shape {tuple(labels.shape)}, and the scores have shape "
            f"{tuple(scores.shape)}. Soft targets need the shape of the scores, and class numbers an integer type."
        )
    return -(_beside(labels, scores) * flow.log_softmax(scores, dim=scores.ndim - 1)).sum(-1).mean()


class SoftTargetCrossEntropy(nn.Module):
    """The mean cross-entropy of scores [batch, classes] against probabilities, such as mixup gives."""

    def forward(self, scores: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        return _soft_cross_entropy(scores, labels)


def class_loss(scores: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    """The mean loss of scores [batch, classes]: cross-entropy against class numbers or probabilities, or with
    one class the squared error."""
    batch, classes = scores.shape
    if classes == 1:
        if labels.numel() != batch:
            raise DataError(f"A regression takes one label a row, not labels of shape {tuple(labels.shape)}.")
        return flow.square(scores - _beside(labels, scores).reshape(batch, 1)).mean()
    if labels.is_floating_point():
        return _soft_cross_entropy(scores, labels)
    numbers = labels.squeeze(1) if tuple(labels.shape) == (batch, 1) else labels
    return token_mean(cross_entropy(scores, numbers), labels)
