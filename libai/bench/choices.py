"""Refusing a name that a benchmark's input file may not use."""

from collections.abc import Collection
from typing import Any

from libai.config.nodes import nearest
from libai.errors import ConfigError


def one_of(value: Any, known: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in known:
        near = nearest(str(value)[:100], known, cutoff=0.6)
        remedy = f"Did you mean {near}?" if near else f"Choose from {', '.join(known)}."
        raise ConfigError(f"{what} {value!r:.100}. {remedy}")
    return value
