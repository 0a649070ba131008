"""A classifier's loss, for each form that its labels come in."""

from libai.errors import ConfigError, DataError
from libai.layers.cross_entropy import cross_entropy, token_mean
from libai.runtime import flow, nn

PROBLEM_TYPES = "regression", "single_label_classification", "multi_label_classification"
REGRESSION, SINGLE_LABEL, MULTI_LABEL = PROBLEM_TYPES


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
    """The mean cross-entropy of `scores` against the probabilities `labels`, both [batch, classes]. A scalar."""

    def forward(self, scores: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        return _soft_cross_entropy(scores, labels)


def check_problem_type(problem_type: str | None, classes: int) -> str | None:
    """Return `problem_type` if a classifier with that many outputs can have it."""
    if problem_type is not None and problem_type not in PROBLEM_TYPES:
        raise ConfigError(
            f"problem_type is {problem_type!r}, and must be None or one of {', '.join(PROBLEM_TYPES)}."
        )
    if problem_type == SINGLE_LABEL and classes == 1:
        raise ConfigError(
            f"problem_type={SINGLE_LABEL!r} needs at least 2 classes. For two, give num_labels=2."
        )
    return problem_type


def class_loss(scores: flow.Tensor, labels: flow.Tensor, problem_type: str | None = None) -> flow.Tensor:
    """The mean loss of `scores` [batch, classes]. `problem_type` has transformers' values.

    "regression" is the squared error, and "multi_label_classification" the binary cross-entropy of each class.
    Both take a label for each score. "single_label_classification" is the cross-entropy against class numbers
    [batch] or probabilities [batch, classes]. None means that too, or with one class regression.
    """
    batch, classes = scores.shape
    if problem_type == MULTI_LABEL:
        return (
            nn.functional.softplus(scores) - scores * _one_for_each_score(labels, scores, MULTI_LABEL)
        ).mean()
    if problem_type == REGRESSION or classes == 1:
        return flow.square(scores - _one_for_each_score(labels, scores, REGRESSION)).mean()
    if labels.is_floating_point():
        return _soft_cross_entropy(scores, labels)
    numbers = labels.squeeze(1) if tuple(labels.shape) == (batch, 1) else labels
    return token_mean(cross_entropy(scores, numbers), labels)


def _one_for_each_score(labels: flow.Tensor, scores: flow.Tensor, problem_type: str) -> flow.Tensor:
    batch, classes = scores.shape
    if classes == 1 and labels.numel() != batch:
        raise DataError(
            f"A model with one output takes one label a row, not labels of shape {tuple(labels.shape)}."
        )
    if classes > 1 and labels.shape != scores.shape:
        raise DataError(
            f"With problem_type={problem_type!r} the labels need the shape of the scores, {(batch, classes)}, but "
            f"they have {tuple(labels.shape)}. For class numbers, give the model problem_type=None."
        )
    return _beside(labels, scores).reshape(batch, classes)
