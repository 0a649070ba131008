"""T5's span corruption on token files."""

from __future__ import annotations

import itertools
import logging
from typing import Any

import numpy as np

from libai.data.data_utils import IndexedDataset
from libai.data.datasets.masked import MaskedDataset
from libai.data.structures import UNSCORED, Instance, instance_from_arrays, padded
from libai.errors import ConfigError
from libai.utils.checks import check_count, check_probability
from libai.utils.text_files import PathLike

logger = logging.getLogger(__name__)
_MEAN_SPAN = 3


class T5Dataset(MaskedDataset):
    """The encoder reads a passage with sentinels in place of some spans; the decoder writes those spans.

    The sentinels are the tokenizer's `additional_special_tokens`. Masks are [queries, keys], or with
    `full_masks=False` just [keys], which gives the same loss from `T5ForPreTraining` and is quicker.
    """

    def __init__(
        self,
        name: str,
        tokenizer: Any,
        indexed_dataset: IndexedDataset | None,
        data_prefix: PathLike | None,
        max_num_samples: int | None,
        masked_lm_prob: float,
        max_seq_length: int,
        max_seq_length_dec: int,
        short_seq_prob: float = 0.0,
        seed: int = 1234,
        full_masks: bool = True,
    ) -> None:
        self.max_seq_length = check_count("max_seq_length", max_seq_length, 3)
        self.max_seq_length_dec = check_count("max_seq_length_dec", max_seq_length_dec, 3)
        self.masked_lm_prob = check_probability("masked_lm_prob", masked_lm_prob, ends=False)
        self.short_seq_prob = check_probability("short_seq_prob", short_seq_prob)
        self.full_masks = full_masks
        self.pad_id, self.eos_id = (
            self._special_id(tokenizer, "pad"),
            self._special_id(tokenizer, "eos", "sep"),
        )
        self.bos_id = self._special_id(tokenizer, "bos", "pad")
        self.sentinels = tokenizer.convert_tokens_to_ids(list(tokenizer.additional_special_tokens))
        if not self.sentinels:
            raise ConfigError(
                f"T5Dataset needs sentinel tokens, but {type(tokenizer).__name__} has no additional_special_tokens. "
                "Use T5Tokenizer with extra_ids=100, or add such tokens."
            )
        self.longest = self._longest_passage()
        super().__init__(name, tokenizer, data_prefix, indexed_dataset, max_num_samples, seed)

    def _counts(self, length: int) -> tuple[int, int]:
        """How many tokens of a passage are hidden, and in how many spans."""
        hidden = min(max(1, round(length * self.masked_lm_prob)), length - 1)
        return hidden, min(max(1, round(hidden / _MEAN_SPAN)), length - hidden)

    def _longest_passage(self) -> int:
        """Passages are cut to fit, so that neither side is ever truncated."""
        length = 2
        while True:
            hidden, spans = self._counts(length + 1)
            if length + 1 - hidden + spans + 1 > self.max_seq_length:
                return length
            if hidden + spans + 1 > self.max_seq_length_dec or spans > len(self.sentinels):
                logger.warning(
                    f"max_seq_length_dec={self.max_seq_length_dec} and {len(self.sentinels)} sentinel tokens allow "
                    f"passages of {length} tokens, which do not fill max_seq_length={self.max_seq_length}."
                )
                return length
            length += 1

    def _mask(self, ids: np.ndarray, start: int, random: np.random.RandomState) -> Instance:
        hidden, spans = self._counts(len(ids))
        # Kept and hidden runs alternate. The first and last kept ones may be empty, so a span can be anywhere.
        kept = _partition(len(ids) - hidden + 2, spans + 1, random)
        kept[[0, -1]] -= 1
        lengths = np.column_stack([kept[:-1], _partition(hidden, spans, random)]).ravel()
        runs = [run.tolist() for run in np.split(ids, np.cumsum(lengths))]
        marks = [[sentinel] for sentinel in self.sentinels[:spans]]
        source = [*_interleaved(runs[:-1:2], marks), *runs[-1], self.eos_id]
        target = [*_interleaved(marks, runs[1::2]), self.eos_id]

        encoder = across = np.arange(self.max_seq_length) < len(source)
        decoder = scored = np.arange(self.max_seq_length_dec) < len(target)
        if self.full_masks:
            across = np.outer(decoder, encoder)
            encoder, decoder = np.outer(encoder, encoder), np.tril(np.outer(decoder, decoder))
        inputs = dict(
            encoder_input_ids=padded(source, self.max_seq_length, self.pad_id),
            decoder_input_ids=padded([self.bos_id, *target[:-1]], self.max_seq_length_dec, self.pad_id),
            encoder_attn_mask=encoder,
            decoder_attn_mask=decoder,
            encoder_decoder_attn_mask=across,
        )
        labels = padded(target, self.max_seq_length_dec, UNSCORED)
        return instance_from_arrays(inputs, dict(lm_labels=labels, loss_mask=scored))


def _partition(total: int, parts: int, random: np.random.RandomState) -> np.ndarray:
    """Random positive lengths with this sum."""
    cuts = np.sort(random.permutation(total - 1)[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)


def _interleaved(first: list[list[int]], second: list[list[int]]) -> list[int]:
    return list(itertools.chain.from_iterable(a + b for a, b in zip(first, second, strict=True)))
