"""Continue rows of token ids, on any layout. Every rank makes the same call and gets the same tokens."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from libai import parallel
from libai.errors import ConfigError, DataError
from libai.inference.arrays import Rows
from libai.inference.options import read_options
from libai.inference.scoring import is_encoder_decoder, scorer_for
from libai.inference.search import Search, Step, texts_of
from libai.models.contract import evaluation_mode
from libai.runtime import nn

logger = logging.getLogger(__name__)
DEFAULT_NEW_TOKENS = 100


def stream_ids(
    model: nn.Module,
    prompts: Rows,
    max_new_tokens: int | None = None,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop_ids: Collection[int] = (),
    start_id: int | None = None,
    vocab_size: int | None = None,
    context: int | None = None,
    **options: Any,
) -> Iterator[Step]:
    """Each step's token for each prompt; None once a row has written one of `stop_ids`.

    An encoder-decoder encodes the prompts, and its decoder begins with `start_id`. Only ids below
    `vocab_size` are drawn. The model sees the last `context` tokens, by default its `max_positions`.
    `options` are transformers', such as `num_beams` and `repetition_penalty`; docs/generation.md lists them.
    With `num_return_sequences`, each prompt has that many neighbouring rows.
    """
    if max_new_tokens is None and options.get("max_length") is None:
        max_new_tokens = DEFAULT_NEW_TOKENS
    for name, value in ("eos_token_id", stop_ids), ("decoder_start_token_id", start_id):
        if options.get(name) is None:
            options[name] = value
    sampling = dict(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    settings = read_options({**options, **sampling, "max_new_tokens": max_new_tokens})
    own_limit = getattr(model, "max_positions", None) if context is None else None
    context = context or own_limit
    rows = [_checked(prompt, number, context) for number, prompt in enumerate(prompts, 1)]
    sources = None
    if is_encoder_decoder(model):
        if settings.start_id is None:
            raise ConfigError("An encoder-decoder needs start_id, its decoder's first token. T5's is 0.")
        sources, rows = rows, [[settings.start_id] for _ in rows]
    search = Search(settings, rows, sources)
    warn_of_window(own_limit, search.limits + search.for_each_row([len(row) for row in rows]))
    sources = None if sources is None else search.for_each_row(sources)
    return search.steps(scorer_for(model, context, sources, vocab_size, settings.use_cache))


def generate_ids(
    model: nn.Module, prompts: Rows, max_new_tokens: int | None = None, **options: Any
) -> list[list[int]]:
    """The new tokens of each prompt, with the stop token if one came. The options are `stream_ids`'s."""
    with evaluation_mode(model):
        steps = list(stream_ids(model, prompts, max_new_tokens, **options))
    return texts_of(steps, len(prompts) * (options.get("num_return_sequences") or 1))


def warn_of_window(context: int | None, longest_texts: np.ndarray) -> None:
    if context and longest_texts.max(initial=0) - 1 > context and parallel.is_main_process():
        logger.warning(
            "Once a text is over %d tokens long, the model sees only its last %d.", context, context
        )


def _checked(prompt: Sequence[int], number: int, context: int | None) -> list[int]:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise DataError(f"Prompt {number} is {prompt!r:.60}. Each prompt must be a list of one or more ids.")
    if context is not None and len(ids) > context:
        raise DataError(f"Prompt {number} has {len(ids)} tokens, and the model takes {context}. Shorten it.")
    return ids.tolist()
