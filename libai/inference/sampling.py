"""Continue a prompt with a language model, on any layout."""

from collections.abc import Sequence

import numpy as np

from libai.errors import ConfigError, ModelError
from libai.models.contract import evaluation_mode, run_model
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from libai.utils import shards


def sample_tokens(
    model: nn.Module,
    prompt: Sequence[int],
    count: int,
    *,
    context: int,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    seed: int = 0,
) -> list[int]:
    """`count` tokens that follow `prompt`, the same on every rank, all of which must call this.

    `model(input_ids=...)` must return `prediction_scores`; it sees the last `context` tokens. A temperature
    of 0 takes the likeliest token. Only ids below `vocab_size` are drawn, for a model with a padded table.
    """
    if not prompt or temperature < 0:
        raise ConfigError(
            f"Sampling needs a prompt and a temperature of at least 0, not {prompt!r} and {temperature}."
        )
    tokens, rng = list(prompt), np.random.default_rng(seed)
    with evaluation_mode(model):
        for _ in range(count):
            row = flow.tensor([tokens[-context:]], dtype=flow.int64)
            ids = shards.from_local(row, row.shape, dist.get_layer_placement(0), dist.get_broadcast_sbp())
            outputs = run_model(model, {"input_ids": ids})
            if "prediction_scores" not in outputs:
                raise ModelError(
                    f"Sampling needs the output prediction_scores, but the model gave {list(outputs)}."
                )
            scores = dist.tton(outputs["prediction_scores"][:, -1:])[0, 0, :vocab_size].astype(np.float64)
            # The largest of scores plus Gumbel noise is a draw from their softmax.
            tokens.append(int(np.argmax(scores + temperature * rng.gumbel(size=len(scores)))))
    return tokens[len(prompt) :]
