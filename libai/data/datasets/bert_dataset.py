"""Masked language modelling on token files, with BERT's second task of telling the order of two segments."""

from __future__ import annotations

from typing import Any

import numpy as np

from libai.data.data_utils import IndexedDataset
from libai.data.datasets.masked import MaskedDataset
from libai.data.structures import UNSCORED, Instance, instance_from_arrays, padded
from libai.errors import ConfigError
from libai.tokenizer.chinese import continuation_ids
from libai.utils.checks import check_count, check_probability
from libai.utils.text_files import PathLike


class BertDataset(MaskedDataset):
    """`[CLS] A [SEP] B [SEP]`, where `ns_labels` is 1 if A and B were swapped; without `binary_head`, one segment.

    Whole words are chosen up to `mask_lm_prob` of the tokens. Of their tokens 80% become `[MASK]`, 10% a
    random token, and 10% stay. `lm_labels` has the true ids there, and `loss_mask` marks the places.

    Token files that were made with `do_chinese_wwm` write the later characters of a Chinese word as `##x`. With
    `masking_style="bert-cn-wwm"` that only groups them into words, and `input_ids` has the plain `x`.
    """

    _word_continues_with: str | None = "##"

    def __init__(
        self,
        name: str,
        tokenizer: Any,
        indexed_dataset: IndexedDataset | None,
        data_prefix: PathLike | None,
        max_num_samples: int | None,
        mask_lm_prob: float,
        max_seq_length: int,
        short_seq_prob: float = 0.0,
        seed: int = 1234,
        binary_head: bool = True,
        masking_style: str = "bert",
    ) -> None:
        if masking_style not in ("bert", "bert-cn-wwm"):
            raise ConfigError(f"masking_style={masking_style!r} must be 'bert' or 'bert-cn-wwm'.")
        frame = 3 if binary_head else 2
        self.max_seq_length = check_count("max_seq_length", max_seq_length, frame + 2)
        self.longest, self.binary_head = max_seq_length - frame, binary_head
        self.mask_lm_prob = check_probability("mask_lm_prob", mask_lm_prob)
        self.short_seq_prob = check_probability("short_seq_prob", short_seq_prob)
        self.cls_id, self.sep_id, self.mask_id, self.pad_id = (
            self._special_id(tokenizer, name) for name in ("cls", "sep", "mask", "pad")
        )
        super().__init__(name, tokenizer, data_prefix, indexed_dataset, max_num_samples, seed)
        self._ordinary = np.ones(len(tokenizer), bool)
        self._ordinary[tokenizer.all_special_ids] = False
        self._replacements = np.flatnonzero(self._ordinary)
        self._continues = np.zeros(len(tokenizer), bool)
        self._plain_ids = np.arange(len(tokenizer))
        if masking_style == "bert-cn-wwm":
            marked = continuation_ids(tokenizer.get_vocab())
            self._plain_ids[list(marked.values())] = list(marked)
        if mark := self._word_continues_with:
            self._continues[[i for token, i in tokenizer.get_vocab().items() if token.startswith(mark)]] = (
                True
            )

    def _mask(self, ids: np.ndarray, start: int, random: np.random.RandomState) -> Instance:
        segments, swapped = [ids], False
        if self.binary_head:
            cut, swapped = self._cut(ids, start, random), random.random_sample() < 0.5
            segments = [ids[cut:], ids[:cut]] if swapped else [ids[:cut], ids[cut:]]
        row = np.concatenate([[self.cls_id], *(np.append(segment, self.sep_id) for segment in segments)])
        places, length = np.arange(self.max_seq_length), len(row)
        row, labels = padded(row, len(places), self.pad_id), np.full(len(places), UNSCORED)

        chosen = self._choose(row, random)
        labels[chosen] = row[chosen]
        fate, others = random.random_sample(len(chosen)), random.choice(self._replacements, len(chosen))
        row[chosen] = np.where(fate < 0.8, self.mask_id, np.where(fate < 0.9, others, row[chosen]))
        if (
            self._plain_ids[ids] != ids
        ).any():  # other text keeps its random tokens, and so is masked as "bert"
            row = self._plain_ids[row]

        second = (places >= len(segments[0]) + 2) & (places < length)
        return instance_from_arrays(
            dict(input_ids=row, attention_mask=places < length, tokentype_ids=second.astype(np.int64)),
            dict(ns_labels=np.array(swapped, np.int64), lm_labels=labels, loss_mask=labels != UNSCORED),
        )

    def _cut(self, ids: np.ndarray, start: int, random: np.random.RandomState) -> int:
        """Where the second segment begins: with a sentence if there is one, else with a word."""
        places = self.indexed_dataset.starts_between(start, start + len(ids)) - start
        if not len(places):
            places = 1 + np.flatnonzero(~self._continues[ids[1:]])
        return random.choice(places) if len(places) else random.randint(1, len(ids))

    def _choose(self, row: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        places = np.flatnonzero(self._ordinary[row])
        if not len(places) or not self.mask_lm_prob:
            return places[:0]
        begins = ~self._continues[row[places]] | (np.diff(places, prepend=-2) > 1)
        word = np.cumsum(begins) - 1
        sizes = np.bincount(word).tolist()
        order = random.permutation(len(sizes)).tolist()
        room, taken = max(1, round(self.mask_lm_prob * len(places))), np.zeros(len(sizes), bool)
        for number in order:
            if sizes[number] <= room:
                taken[number] = True
                if not (room := room - sizes[number]):
                    break
        if not taken.any():  # every word is too long, and a sample should score something
            taken[order[0]] = True
        return places[taken[word]]
