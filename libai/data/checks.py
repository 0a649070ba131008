"""Checks of the numbers that data sets, transforms and loaders take. Each returns its value."""

from numbers import Integral
from typing import Any

from libai.errors import ConfigError


def check_count(key: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{key}={value!r} must be a whole number, {least} or more.")
    return int(value)


def check_probability(key: str, value: Any, ends: bool = True) -> float:
    """`ends` says whether 0 and 1 themselves will do."""
    if not isinstance(value, int | float) or not (0 <= value <= 1 if ends else 0 < value < 1):
        raise ConfigError(f"{key}={value!r} must be a number {'from 0 to 1' if ends else 'between 0 and 1'}.")
    return value
