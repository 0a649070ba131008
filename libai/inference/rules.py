"""The processors and stopping criteria that a search's options ask for, applied to the search's arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from libai.errors import ConfigError
from libai.inference.arrays import Rows, as_on_rank_zero, pad_rows, to_array, to_tensor
from libai.inference.generator import generation_logits_processor as processors
from libai.inference.generator.generation_stopping_criteria import MaxTimeCriteria, StoppingCriteriaList
from libai.inference.options import Options


class Rules:
    """For a search that begins with `rows`, of which each `rows_per_prompt` neighbours have the same prompt.

    `limits` has the most new tokens of each row, `padding` the number of pad tokens that it begins with, and
    `sources` each row's input to the encoder, or else its prompt.
    """

    def __init__(
        self,
        options: Options,
        rows: Rows,
        rows_per_prompt: int,
        limits: np.ndarray,
        padding: np.ndarray,
        sources: Rows,
    ) -> None:
        self._options = options
        lengths, ends = np.array([len(row) for row in rows], np.int64), options.eos_token_id
        own: list[Any] = []  # in transformers' order
        if options.repetition_penalty != 1:
            own.append(processors.RepetitionPenaltyLogitsProcessor(options.repetition_penalty, padding))
        if options.no_repeat_ngram_size:
            own.append(processors.NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size))
        if size := options.encoder_no_repeat_ngram_size:
            own.append(processors.EncoderNoRepeatNGramLogitsProcessor(size, [list(row) for row in sources]))
        if options.min_length or options.min_new_tokens:
            least = lengths + options.min_new_tokens if options.min_new_tokens else options.min_length
            own.append(processors.MinLengthLogitsProcessor(least, ends))
        if allowed := options.prefix_allowed_tokens_fn:
            own.append(processors.PrefixConstrainedLogitsProcessor(allowed, rows_per_prompt))
        if options.forced_bos_token_id is not None:
            own.append(processors.ForcedBOSTokenLogitsProcessor(options.forced_bos_token_id))
        if options.forced_eos_token_id:
            own.append(
                processors.ForcedEOSTokenLogitsProcessor(lengths + limits, options.forced_eos_token_id)
            )
        if options.remove_invalid_values:
            own.append(processors.InfNanRemoveLogitsProcessor())
        if (decay := options.exponential_decay_length_penalty) is not None:
            own.append(processors.ExponentialDecayLengthPenalty(decay, ends, lengths))
        # A user's processor takes the place of the option's processor of the same class.
        users = list(options.logits_processor)
        for place, processor in enumerate(own):
            if twin := next((each for each in users if type(each) is type(processor)), None):
                own[place] = users.pop(users.index(twin))
        self._processors = own + users + [processors.LogitNormalization()] * bool(options.renormalize_logits)
        self._criteria = StoppingCriteriaList(options.stopping_criteria)

    def start_clock(self) -> None:
        if self._options.max_time is not None:
            self._criteria.append(MaxTimeCriteria(self._options.max_time))

    def process(self, rows: Rows, scores: np.ndarray) -> np.ndarray:
        """The scores [rows, vocabulary] after all processors. `scores` itself may be changed."""
        for processor in self._processors:
            if type(processor).__call__ is processors.LogitsProcessor.__call__:
                processor.adjust(rows, scores)
                continue
            result = self._call(processor, rows, scores)
            if result.shape != scores.shape:
                raise ConfigError(
                    f"The logits processor {processor!r} must return scores of shape {scores.shape}, but "
                    f"returned {result.shape or result}."
                )
            scores = result.astype(np.float32)
        return scores

    @property
    def has_criteria(self) -> bool:
        return bool(self._criteria)

    def stops(self, rows: Rows, scores: np.ndarray) -> np.ndarray:
        """For each row, whether a criterion ends it. `scores` are those that its last token was chosen from."""
        stops = self._call(self._criteria, rows, scores).ravel()
        if len(stops) not in (1, len(rows)):
            raise ConfigError(
                f"stopping_criteria must give one bool, or one for each of the {len(rows)} rows, not {len(stops)}."
            )
        return as_on_rank_zero(np.broadcast_to(stops, len(rows)).astype(np.int64)).astype(bool)

    def _call(self, callback: Callable[..., Any], rows: Rows, scores: np.ndarray) -> np.ndarray:
        ids, _ = pad_rows(rows, left=True, filler=self._options.filler_id)
        return to_array(callback(to_tensor(ids), to_tensor(scores)))
