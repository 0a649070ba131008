"""Rules that change a step's scores before a token is chosen, under transformers' names.

Each is called as `processor(input_ids, scores)`, with ids [rows, length] and scores [rows, vocabulary], and
returns new scores. Where a length is a setting, it may also be an array with a length for each row.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from libai.errors import ConfigError
from libai.inference import sampling
from libai.inference.arrays import Rows, to_array, to_kind_of, to_tensor
from libai.inference.options import check_number, token_ids
from libai.utils.checks import check_count, check_probability


class LogitsProcessor:
    """Override `__call__` to work on tensors, or `adjust` to work on NumPy arrays, which is faster."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        values = to_array(scores)
        self.adjust(to_array(input_ids).tolist(), values)
        return to_kind_of(values, scores)

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        """Change `scores` in place. `rows` has each row's ids so far; their lengths may differ."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__ or adjust.")


LogitsWarper = LogitsProcessor


class LogitsProcessorList(list):
    """Calls its processors in order."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


def _lengths(rows: Rows) -> np.ndarray:
    return np.array([len(row) for row in rows])


def _known(ids: Any, scores: np.ndarray) -> np.ndarray:
    """The ids that have a score. A prompt may hold others, where the search is limited to part of the table."""
    ids = np.asarray(ids, np.int64)
    return ids[ids < scores.shape[-1]]


class MinLengthLogitsProcessor(LogitsProcessor):
    """Forbids the end token until a row, with its prompt, has `min_length` tokens."""

    def __init__(self, min_length: Any, eos_token_id: Any) -> None:
        self.min_length, self.eos_token_id = min_length, token_ids("eos_token_id", eos_token_id)

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        scores[np.ix_(_lengths(rows) < self.min_length, _known(self.eos_token_id, scores))] = -np.inf


class RepetitionPenaltyLogitsProcessor(LogitsProcessor):
    """Lowers the score of each token that the row already has, but for its first `prompt_ignore_length`."""

    def __init__(self, penalty: float, prompt_ignore_length: Any = 0) -> None:
        self.penalty = check_number("repetition_penalty", penalty, above=0)
        self.prompt_ignore_length = prompt_ignore_length

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        starts = np.broadcast_to(self.prompt_ignore_length, len(rows))
        for row, line, start in zip(rows, scores, starts, strict=True):
            seen = _known(row[start:], line)
            line[seen] = np.where(line[seen] < 0, line[seen] * self.penalty, line[seen] / self.penalty)


def _forbid_ngrams(source: Sequence[int], row: Sequence[int], size: int, line: np.ndarray) -> None:
    """Forbid each token that would end `row` in `size` tokens that also stand together in `source`."""
    if len(source) >= size and len(row) >= size - 1:
        ngrams = np.lib.stride_tricks.sliding_window_view(np.asarray(source), size)
        begun = (ngrams[:, :-1] == np.asarray(row[len(row) - size + 1 :])).all(1)
        line[_known(ngrams[begun, -1], line)] = -np.inf


class NoRepeatNGramLogitsProcessor(LogitsProcessor):
    """No run of `ngram_size` tokens comes twice in a row of ids."""

    def __init__(self, ngram_size: int) -> None:
        self.ngram_size = check_count("ngram_size", ngram_size, 1)

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        for row, line in zip(rows, scores, strict=True):
            _forbid_ngrams(row, row, self.ngram_size, line)


class EncoderNoRepeatNGramLogitsProcessor(LogitsProcessor):
    """No run of `encoder_ngram_size` tokens is copied from the row's prompt in `encoder_input_ids`."""

    def __init__(self, encoder_ngram_size: int, encoder_input_ids: Any) -> None:
        self.ngram_size = check_count("encoder_ngram_size", encoder_ngram_size, 1)
        is_list = isinstance(encoder_input_ids, list)
        self.sources = encoder_input_ids if is_list else np.atleast_2d(to_array(encoder_input_ids))

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        rows_per_prompt = len(rows) // len(self.sources)
        for index, row in enumerate(rows):
            _forbid_ngrams(self.sources[index // rows_per_prompt], row, self.ngram_size, scores[index])


class PrefixConstrainedLogitsProcessor(LogitsProcessor):
    """Allows only the ids that `prefix_allowed_tokens_fn(number of the prompt, tensor of the row's ids)` lists."""

    def __init__(self, prefix_allowed_tokens_fn: Callable[..., Any], num_beams: int) -> None:
        self.allowed_after, self.num_beams = prefix_allowed_tokens_fn, num_beams

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        allowed = np.full_like(scores, -np.inf)
        for index, row in enumerate(rows):
            ids = self.allowed_after(index // self.num_beams, to_tensor(np.array(row, np.int64)))
            allowed[index, _checked("prefix_allowed_tokens_fn's result", ids, scores)] = 0
        scores += allowed
        # As in transformers, this rule wins where earlier ones have forbidden all that it allows for a prompt.
        stuck = np.isneginf(scores).reshape(len(rows) // self.num_beams, -1).all(1).repeat(self.num_beams)
        scores[stuck] = allowed[stuck]


def _checked(name: str, ids: Any, scores: np.ndarray) -> np.ndarray:
    ids = list(token_ids(name, ids))
    if max(ids, default=0) >= scores.shape[1]:
        raise ConfigError(f"{name} has the id {max(ids)}, outside the vocabulary of {scores.shape[1]}.")
    return np.array(ids, np.int64)


def _force(name: str, ids: Any, chosen_rows: np.ndarray, scores: np.ndarray) -> None:
    scores[chosen_rows] = -np.inf
    scores[np.ix_(chosen_rows, _checked(name, ids, scores))] = 0


class ForcedBOSTokenLogitsProcessor(LogitsProcessor):
    """Makes `bos_token_id` a row's second token, which for an encoder-decoder is the first that it writes."""

    def __init__(self, bos_token_id: int) -> None:
        self.bos_token_id = bos_token_id

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        _force("forced_bos_token_id", self.bos_token_id, _lengths(rows) == 1, scores)


class ForcedEOSTokenLogitsProcessor(LogitsProcessor):
    """Makes `eos_token_id` the last token of a row that reaches `max_length`."""

    def __init__(self, max_length: Any, eos_token_id: Any) -> None:
        self.max_length, self.eos_token_id = max_length, eos_token_id

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        _force("forced_eos_token_id", self.eos_token_id, _lengths(rows) == self.max_length - 1, scores)


class InfNanRemoveLogitsProcessor(LogitsProcessor):
    """Replaces NaN by 0, and infinities by the largest finite numbers."""

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        np.nan_to_num(scores, copy=False)


class ExponentialDecayLengthPenalty(LogitsProcessor):
    """With (start, factor): after `start` new tokens, the end token's score rises by `factor` with each token."""

    def __init__(
        self, exponential_decay_length_penalty: Any, eos_token_id: Any, input_ids_seq_length: Any
    ) -> None:
        name, pair = "exponential_decay_length_penalty", exponential_decay_length_penalty
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ConfigError(
                f"{name}={pair!r} must be a pair: the new tokens before it starts, and a factor."
            )
        self.start = check_number(f"{name}[0]", pair[0]) + input_ids_seq_length
        self.factor = check_number(f"{name}[1]", pair[1], above=0)
        self.eos_token_id = token_ids("eos_token_id", eos_token_id)

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        ends = _known(self.eos_token_id, scores)
        growth = self.factor ** np.maximum(_lengths(rows) - self.start, 0) - 1
        size = np.where(np.isfinite(scores[:, ends]), np.abs(scores[:, ends]), 0)
        scores[:, ends] += size * growth[:, None]


class LogitNormalization(LogitsProcessor):
    """Makes the scores log-probabilities again, which matters to beams after other processors changed them."""

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        alive = ~np.isneginf(scores).all(1)
        scores[alive] = sampling.log_softmax(scores[alive])


NormalizationLogitsProcessor = LogitNormalization  # the original LiBai's name


class TemperatureLogitsWarper(LogitsProcessor):
    def __init__(self, temperature: float) -> None:
        self.temperature = check_number("temperature", temperature, above=0)

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        scores /= self.temperature


class _Filter(LogitsProcessor):
    """Gives `filter_value` to the tokens that `keeps` leaves out."""

    def __init__(self, filter_value: float, min_tokens_to_keep: int) -> None:
        self.filter_value = filter_value
        self.min_tokens_to_keep = check_count("min_tokens_to_keep", min_tokens_to_keep, 1)

    def keeps(self, line: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def adjust(self, rows: Rows, scores: np.ndarray) -> None:
        for line in scores:
            if np.isfinite(line.max()):  # else the row has ended, or the search is about to report it
                line[~self.keeps(line)] = self.filter_value


class TopKLogitsWarper(_Filter):
    """Keeps the `top_k` likeliest tokens."""

    def __init__(self, top_k: int, filter_value: float = -np.inf, min_tokens_to_keep: int = 1) -> None:
        super().__init__(filter_value, min_tokens_to_keep)
        self.top_k = check_count("top_k", top_k, 1)

    def keeps(self, line: np.ndarray) -> np.ndarray:
        return sampling.in_top_k(line, max(self.top_k, self.min_tokens_to_keep))


class TopPLogitsWarper(_Filter):
    """Keeps the fewest likeliest tokens whose probabilities reach `top_p`."""

    def __init__(self, top_p: float, filter_value: float = -np.inf, min_tokens_to_keep: int = 1) -> None:
        super().__init__(filter_value, min_tokens_to_keep)
        self.top_p = check_probability("top_p", top_p)

    def keeps(self, line: np.ndarray) -> np.ndarray:
        nucleus = sampling.in_nucleus(sampling.weights_of(line), self.top_p)
        return nucleus | sampling.in_top_k(line, self.min_tokens_to_keep)


class TypicalLogitsWarper(_Filter):
    """Keeps the tokens whose surprise is nearest the entropy, until their probabilities reach `mass`."""

    def __init__(self, mass: float = 0.9, filter_value: float = -np.inf, min_tokens_to_keep: int = 1) -> None:
        super().__init__(filter_value, min_tokens_to_keep)
        self.mass = check_probability("mass", mass)

    def keeps(self, line: np.ndarray) -> np.ndarray:
        return sampling.in_typical_set(sampling.weights_of(line), self.mass, self.min_tokens_to_keep)
