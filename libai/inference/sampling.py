"""Choose the next token from a model's scores."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from libai.errors import ConfigError, ModelError


@dataclass(frozen=True)
class Sampling:
    """Temperature, top-k, top-p and then typical-p, in transformers' order. A temperature of 0 is greedy."""

    temperature: float | None = None  # None means 1 if one of the others is given, else 0
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None

    def __post_init__(self) -> None:
        heat, k = self.temperature, self.top_k
        if heat is not None and not (isinstance(heat, Real) and 0 <= heat < np.inf):
            raise ConfigError(f"temperature={heat!r} must be a number of at least 0; 0 is greedy.")
        if k is not None and not (isinstance(k, Integral) and k >= 1):
            raise ConfigError(f"top_k={k!r} must be a whole number of at least 1. Leave it out for no limit.")
        for name, p in ("top_p", self.top_p), ("typical_p", self.typical_p):
            if p is not None and not (isinstance(p, Real) and 0 < p <= 1):
                raise ConfigError(f"{name}={p!r} must be above 0 and at most 1. Leave it out for no limit.")
        if heat is None:
            limited = (k, self.top_p, self.typical_p) != (None, None, None)
            object.__setattr__(self, "temperature", float(limited))

    def choose(self, scores: np.ndarray, rng: np.random.Generator) -> int:
        best = best_token(scores)
        if not self.temperature:
            return best
        weights = weights_of(scores, self.temperature)
        if self.top_k is not None:
            weights[~in_top_k(scores, self.top_k)] = 0
        if self.top_p is not None and self.top_p < 1:
            weights[~in_nucleus(weights, self.top_p)] = 0
        if self.typical_p is not None and self.typical_p < 1:
            weights[~in_typical_set(weights, self.typical_p)] = 0
        # Each token gets an exponential clock whose rate is its weight, and the first to ring is drawn. Unlike
        # a search of the cumulative sum, this keeps its winner when another layout rounds the scores differently.
        return int((weights / (rng.standard_exponential(len(weights)) + 1e-300)).argmax())


def best_token(scores: np.ndarray) -> int:
    """The place of the highest score, which must be finite."""
    best = int(scores.argmax())  # a NaN wins
    if scores[best] == -np.inf:
        raise ModelError(
            "Every token has the score -inf, so none can follow. Loosen what forbids tokens, such as "
            "no_repeat_ngram_size, prefix_allowed_tokens_fn or logits_processor."
        )
    if not np.isfinite(scores[best]):
        raise ModelError(f"The model gave the score {scores[best]}. Has its training diverged?")
    return best


def weights_of(scores: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Probabilities up to a factor: the best token has the weight 1."""
    with np.errstate(over="ignore"):
        return np.exp((scores.astype(np.float64) - scores.max()) / temperature)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # whoever reads the result reports a NaN
        shifted = scores - scores.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def in_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Which tokens are among the `k` best. Ties with the last one count too."""
    k = min(k, len(scores))
    return scores >= np.partition(scores, -k)[-k]


def in_nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """Which tokens are among the fewest likeliest ones that hold `share` of the weight."""
    total = weights.sum()
    # All smaller weights together are under 1 - share of the total, so they need no sorting.
    ordered = np.sort(weights[weights >= min((1 - share) * total / len(weights), weights.max())])[::-1]
    return weights >= ordered[min(int(np.searchsorted(ordered.cumsum(), share * total)), len(ordered) - 1)]


def in_typical_set(weights: np.ndarray, share: float, at_least: int = 1) -> np.ndarray:
    """Which tokens hold `share` of the weight, taking first those whose surprise is nearest the entropy."""
    probabilities, possible = weights / weights.sum(), weights > 0
    with np.errstate(divide="ignore"):
        surprise = -np.log(probabilities)
    possible &= np.isfinite(surprise)
    distance = np.abs(surprise - probabilities[possible] @ surprise[possible])
    order = np.argsort(distance)
    last = max(int(np.searchsorted(probabilities[order].cumsum(), share)), at_least - 1)
    return distance <= distance[order[min(last, len(order) - 1)]]
