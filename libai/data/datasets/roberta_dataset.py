"""Masked language modelling on token files, without BERT's second task."""

from __future__ import annotations

from typing import Any

import numpy as np

from libai.data.data_utils import IndexedDataset
from libai.data.datasets.bert_dataset import BertDataset
from libai.data.structures import Instance
from libai.utils.text_files import PathLike


class RobertaDataset(BertDataset):
    """`<s> A </s>`, masked as for BERT but token by token. There are no `ns_labels`."""

    _word_continues_with = None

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
        masking_style: str = "bert",
    ) -> None:
        super().__init__(
            name,
            tokenizer,
            indexed_dataset,
            data_prefix,
            max_num_samples,
            mask_lm_prob,
            max_seq_length,
            short_seq_prob,
            seed,
            binary_head=False,
            masking_style=masking_style,
        )

    def _mask(self, ids: np.ndarray, start: int, random: np.random.RandomState) -> Instance:
        sample = super()._mask(ids, start, random)
        sample.remove("ns_labels")
        return sample
