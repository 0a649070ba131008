"""What the pre-training data sets share: a run of documents in token files, and an order of samples in it."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from libai.data import split_and_blend
from libai.data.data_utils.indexed_dataset import IndexedDataset, find_prefix
from libai.data.order import sample_index
from libai.data.seeding import current_epoch
from libai.data.structures import Instance
from libai.errors import ConfigError, DataError
from libai.runtime import flow
from libai.utils.checks import check_count
from libai.utils.text_files import PathLike

logger = logging.getLogger(__name__)


class TokenFileDataset(flow.utils.data.Dataset):
    """A subclass cuts documents into numbered pieces with `_plan`, and makes a sample of one with `_sample`.

    The seed shuffles the pieces. Nothing is stored for each piece, so there are no index files to build.
    `max_num_samples` keeps only that many, or goes through them again to reach it.
    """

    deterministic = True

    def __init__(
        self,
        name: str,
        tokenizer: Any,
        data_prefix: PathLike | None,
        indexed_dataset: IndexedDataset | None,
        max_num_samples: int | None,
        seed: int,
    ) -> None:
        if max_num_samples is not None:
            check_count("max_num_samples", max_num_samples, 1)
        self.name, self.tokenizer, self.max_num_samples, self.seed = name, tokenizer, max_num_samples, seed
        self.indexed_dataset = data = _open(data_prefix, indexed_dataset)
        self._vocab_size = None if tokenizer is None else len(tokenizer)
        if getattr(tokenizer, "append_eod", False) and tokenizer.eod_token_id not in data.tokens[-1:]:
            logger.warning(f"append_eod has no effect on {data.prefix}. Make the files with --append-eod.")
        self._use(data.doc_idx)
        if not self._pieces:
            raise DataError(
                f"{data.prefix} has {len(data.tokens):,} tokens, too few for one sample of {type(self).__name__}. "
                "Use more text, or lower max_seq_length."
            )

    def _plan(self) -> int:
        """Prepare to read the documents of `self._doc_idx`, and return the number of pieces."""
        raise NotImplementedError

    def _sample(self, piece: int, visit: int) -> Instance:
        """`visit` counts the earlier passes over the pieces."""
        raise NotImplementedError

    def _use(self, doc_idx: np.ndarray) -> None:
        self._doc_idx = doc_idx
        self._pieces = self._plan()
        self._length = self._pieces and (self.max_num_samples or self._pieces)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Instance:
        position = current_epoch() * self._length + range(self._length)[index]
        visit, place = divmod(position, min(self._length, self._pieces))
        return self._sample(sample_index(place, self._pieces, self.seed), visit)

    def split_documents(self, ratios: Sequence[Fraction]) -> list[TokenFileDataset]:
        """Data sets on consecutive runs of the documents. Only the first, for training, may repeat samples."""
        parts = []
        for number, documents in enumerate(split_and_blend.cut(len(self._doc_idx) - 1, ratios)):
            parts.append(part := copy.copy(self))
            part._use(self._doc_idx[documents.start : documents.stop + 1])
            if number:
                part._length = min(part._length, part._pieces)
        return parts

    @property
    def fingerprint(self) -> str:
        first, last = self._doc_idx[0], self._doc_idx[-1]
        return f"{self.indexed_dataset.fingerprint}[{first}:{last}]/{self._pieces}/{self._length}"

    def _read(self, start: int, stop: int) -> np.ndarray:
        ids = self.indexed_dataset.tokens[start:stop].astype(np.int64)
        if ids.min() < 0 or (self._vocab_size and ids.max() >= self._vocab_size):
            raise DataError(
                f"{self.indexed_dataset.prefix}.bin has ids from {ids.min()} to {ids.max()} near token {start:,}, "
                f"outside the tokenizer's vocabulary ({self._vocab_size}). Use the tokenizer that made the file."
            )
        return ids


def _open(prefix: PathLike | None, data: Any) -> IndexedDataset:
    if data is None:
        return IndexedDataset(find_prefix(prefix))
    if not isinstance(data, IndexedDataset):
        raise ConfigError(
            f"indexed_dataset is of type {type(data).__name__}. Give what get_indexed_dataset returns, or None."
        )
    if prefix and os.path.realpath(os.path.expanduser(prefix)) not in {
        os.path.realpath(data.prefix + end) for end in ("", ".bin", ".idx")
    }:
        logger.warning(f"data_prefix={prefix} has no effect, since indexed_dataset reads {data.prefix}.")
    return data
