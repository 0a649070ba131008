"""Pretrained models and tokenizers in transformers' format, in and out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from libai.hub.tokenizer import load_tokenizer

__all__ = ["load_tokenizer"]
# Imported on first use, so that a tokenizer does not pay for OneFlow.
_HOMES = {"load_tokenizer": "tokenizer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
