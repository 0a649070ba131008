"""Choose the next token from a model's scores."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from libai.errors import ConfigError, ModelError


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p, in transformers' order. A temperature of 0 is greedy."""

    temperature: float | None = None  # None means 1 if top_k or top_p is given, else 0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        heat, k, p = self.temperature, self.top_k, self.top_p
        if heat is not None and not (isinstance(heat, Real) and 0 <= heat < np.inf):
            raise ConfigError(f"temperature={heat!r} must be a number of at least 0; 0 is greedy.")
        if k is not None and not (isinstance(k, Integral) and k >= 1):
            raise ConfigError(f"top_k={k!r} must be a whole number of at least 1. Leave it out for no limit.")
        if p is not None and not (isinstance(p, Real) and 0 < p <= 1):
            raise ConfigError(f"top_p={p!r} must be above 0 and at most 1. Leave it out for no limit.")
        if heat is None:
            object.__setattr__(self, "temperature", 0.0 if k is None and p is None else 1.0)

    def choose(self, scores: np.ndarray, rng: np.random.Generator) -> int:
        best = int(scores.argmax())  # a NaN wins
        if not np.isfinite(scores[best]):
            raise ModelError(f"The model gave the score {scores[best]}. Has its training diverged?")
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((scores.astype(np.float64) - scores[best]) / self.temperature)
        if self.top_k is not None and self.top_k < len(scores):
            weights[scores < np.partition(scores, -self.top_k)[-self.top_k]] = 0
        if self.top_p is not None and self.top_p < 1:
            weights[weights < _least_in_nucleus(weights, self.top_p)] = 0
        # A race of exponential clocks, one for each token. Unlike a search of the cumulative sum, it keeps
        # its winner when another layout rounds the scores differently.
        return int((weights / (rng.standard_exponential(len(weights)) + 1e-300)).argmax())


def _least_in_nucleus(weights: np.ndarray, share: float) -> float:
    total = weights.sum()
    # All smaller weights together are under 1 - share of the total, so they need no sorting.
    ordered = np.sort(weights[weights >= (1 - share) * total / len(weights)])[::-1]
    return ordered[min(int(np.searchsorted(ordered.cumsum(), share * total)), len(ordered) - 1)]
