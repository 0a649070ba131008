"""Build the tokenizer of a config's `tokenization` section, and size the model's vocabulary to it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig

from libai.config import instantiate, try_get_key
from libai.errors import ConfigError
from libai.tokenizer.tokenization_base import PreTrainedTokenizer

logger = logging.getLogger(__name__)


def build_tokenizer(cfg: DictConfig | dict[str, Any]) -> PreTrainedTokenizer:
    """With `append_eod`, a tokenizer that has no end-of-document token uses its eos, else its pad token."""
    if cfg.get("tokenizer") is None:
        raise ConfigError(
            "tokenization.tokenizer is missing. Set it, for example to LazyCall(ByteTokenizer)()."
        )
    tokenizer = instantiate(cfg["tokenizer"])
    if cfg.get("append_eod"):
        ends = (getattr(tokenizer, name, None) for name in ("eod_token", "eos_token", "pad_token"))
        if (end := next(filter(None, ends), None)) is None:
            raise ConfigError(
                f"tokenization.append_eod=True, but {type(tokenizer).__name__} has no eod, eos or pad token. "
                "Give it one, as in '+tokenization.tokenizer.eod_token=<eod>'."
            )
        if getattr(tokenizer, "eod_token", None) != end:
            tokenizer.eod_token = end
        tokenizer.append_eod = True
    return tokenizer


def fit_vocabulary(cfg: Mapping[str, Any], tokenizer: Any, pretrained_size: int | None) -> None:
    """Set the model's `vocab_size` in `cfg` from the tokenizer, where the config asks for that.

    A new model gets the tokenizer's size if its own is None or is to be padded. A pretrained model, whose
    vocabulary has `pretrained_size` entries, only grows, and only if the tokenizer has more.
    """
    if not hasattr(tokenizer, "padded_vocab_size"):  # a project's own class, which need not derive from ours
        return
    # Padding ignores the tensor-parallel size, because the model must not depend on the layout.
    multiple = cfg["tokenization"].get("make_vocab_size_divisible_by") or 1
    key, sizes = "model.cfg", try_get_key(cfg, "model.cfg")
    if pretrained_size is not None:
        key, sizes = "model", cfg["model"]
        if len(tokenizer) <= pretrained_size:
            if pretrained_size % multiple:
                logger.info(
                    "The pretrained vocabulary of %d is not padded: more rows would change its loss.",
                    pretrained_size,
                )
            return
    elif sizes is None or "vocab_size" not in sizes or (sizes.vocab_size is not None and multiple == 1):
        return
    sizes.vocab_size = tokenizer.padded_vocab_size(multiple)
    logger.info(
        "%s.vocab_size is %d, from the tokenizer's %d entries.", key, sizes.vocab_size, len(tokenizer)
    )
