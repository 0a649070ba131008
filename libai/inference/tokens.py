"""Continue rows of token ids, on any layout. Every rank makes the same call and gets the same tokens."""

import logging
from collections.abc import Collection, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from libai import parallel
from libai.errors import ConfigError, DataError
from libai.inference.sampling import Sampling
from libai.inference.scoring import Rows, is_encoder_decoder, scorer_for
from libai.models.contract import evaluation_mode
from libai.runtime import flow, nn

logger = logging.getLogger(__name__)


def stream_ids(
    model: nn.Module,
    prompts: Rows,
    max_new_tokens: int = 100,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop_ids: Collection[int] = (),
    start_id: int | None = None,
    vocab_size: int | None = None,
    context: int | None = None,
) -> Iterator[list[int | None]]:
    """Each step's token for each prompt; None once a row has written one of `stop_ids`.

    An encoder-decoder encodes the prompts, and its decoder begins with `start_id`. Only ids below
    `vocab_size` are drawn. The model sees the last `context` tokens, by default its `max_positions`.
    """
    sampling = Sampling(temperature, top_k, top_p)
    for name, value in ("max_new_tokens", max_new_tokens), ("seed", seed):
        if not isinstance(value, Integral) or value < 0:
            raise ConfigError(f"{name}={value!r} must be a whole number of at least 0.")
    own_limit = getattr(model, "max_positions", None) if context is None else None
    context = context or own_limit
    rows = [_checked(prompt, number, context) for number, prompt in enumerate(prompts, 1)]
    sources = None
    if is_encoder_decoder(model):
        if start_id is None:
            raise ConfigError("An encoder-decoder needs start_id, its decoder's first token. T5's is 0.")
        sources, rows = rows, [[start_id] for _ in rows]
    if (
        own_limit
        and max(map(len, rows), default=0) + max_new_tokens - 1 > own_limit
        and parallel.is_main_process()
    ):
        logger.warning(
            "Once a text is over %d tokens long, the model sees only its last %d.", context, context
        )
    score, stops = scorer_for(model, context, sources), set(stop_ids)
    # A generator of its own for each row, so that its text does not depend on the other prompts.
    rngs = [np.random.default_rng([seed, number]) for number in range(len(rows))]

    def steps() -> Iterator[list[int | None]]:
        live, training = [True] * len(rows), any(module.training for module in model.modules())
        for _ in range(max_new_tokens):
            if not any(live):
                return
            # Entered for each step, so that the caller's code between steps keeps its gradients.
            with evaluation_mode(model) if training else flow.no_grad():
                scores = score(rows)[:, :vocab_size]
            own = [sampling.choose(scores[i], rngs[i]) if live[i] else 0 for i in range(len(rows))]
            # Replicas may round differently, and ranks that disagreed on the end would hang.
            tokens = parallel.all_gather_array(np.array(own, np.int64))[0].tolist()
            yield [token if going else None for token, going in zip(tokens, live, strict=True)]
            for index, token in enumerate(tokens):
                rows[index].append(token)
                live[index] &= token not in stops

    return steps()


def generate_ids(
    model: nn.Module, prompts: Rows, max_new_tokens: int = 100, **options: Any
) -> list[list[int]]:
    """The new tokens of each prompt, with the stop token if one came. The options are `stream_ids`'s."""
    with evaluation_mode(model):
        steps = list(stream_ids(model, prompts, max_new_tokens, **options))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]


def _checked(prompt: Sequence[int], number: int, context: int | None) -> list[int]:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise DataError(f"Prompt {number} is {prompt!r:.60}. Each prompt must be a list of one or more ids.")
    if context is not None and len(ids) > context:
        raise DataError(f"Prompt {number} has {len(ids)} tokens, and the model takes {context}. Shorten it.")
    return ids.tolist()
