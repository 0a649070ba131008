"""Build the tokenizer of a config's `tokenization` section."""

from __future__ import annotations

from typing import Any

from libai.config import instantiate
from libai.errors import ConfigError
from libai.tokenizer.tokenization_base import PreTrainedTokenizer


def build_tokenizer(cfg: Any) -> PreTrainedTokenizer:
    """With `append_eod`, a tokenizer that has no end-of-document token uses its eos, else its pad token."""
    if cfg.get("tokenizer") is None:
        raise ConfigError(
            "tokenization.tokenizer is missing. Set it, for example to LazyCall(ByteTokenizer)()."
        )
    tokenizer = instantiate(cfg["tokenizer"])
    if cfg.get("append_eod"):
        tokenizer.eod_token = tokenizer.eod_token or tokenizer.eos_token or tokenizer.pad_token
        if tokenizer.eod_token is None:
            raise ConfigError(
                f"tokenization.append_eod=True, but {type(tokenizer).__name__} has no eod, eos or pad token. "
                "Give it one, as in '+tokenization.tokenizer.eod_token=<eod>'."
            )
        tokenizer.append_eod = True
    return tokenizer
