"""Flattening and printing evaluation results."""

import logging
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)


def flatten_results_dict(results: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a/b": 1}`. None, an evaluator's "no results", is left out."""
    flat = {}
    for name, value in results.items():
        if isinstance(value, Mapping):
            flat.update({f"{name}/{inner}": x for inner, x in flatten_results_dict(value).items()})
        elif value is not None:
            flat[str(name)] = value
    return flat


def print_csv_format(results: Mapping[str, Any] | None) -> None:
    """Log a line `copypaste: <metric>=<value>` for each result, at full precision."""
    for name, value in flatten_results_dict(results or {}).items():
        logger.info("copypaste: %s=%s", name, float(value) if isinstance(value, Real) else value)


def to_numpy(value: Any) -> np.ndarray:
    """A local tensor, an array or a number as an array."""
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
