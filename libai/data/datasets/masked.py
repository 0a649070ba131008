"""What the data sets that hide tokens share: passages within one document, and a generator for each."""

from __future__ import annotations

from typing import Any

import numpy as np

from libai.data.datasets.token_file import TokenFileDataset
from libai.data.seeding import own_generator
from libai.data.structures import Instance
from libai.errors import ConfigError


class MaskedDataset(TokenFileDataset):
    """Cuts each document into passages of `longest` tokens and a last one of at least two."""

    longest: int
    short_seq_prob: float

    def _mask(self, ids: np.ndarray, start: int, random: np.random.RandomState) -> Instance:
        """The sample for a passage, which begins at `start` in the token file."""
        raise NotImplementedError

    def _plan(self) -> int:
        self._bounds = self.indexed_dataset.token_offsets(self._doc_idx)
        passages = (np.diff(self._bounds) + self.longest - 2) // self.longest
        self._first = np.concatenate([[0], np.cumsum(passages)])
        return int(self._first[-1])

    def _sample(self, piece: int, visit: int) -> Instance:
        document = np.searchsorted(self._first, piece, side="right") - 1
        start = int(self._bounds[document] + (piece - self._first[document]) * self.longest)
        length = min(self.longest, int(self._bounds[document + 1]) - start)
        random = own_generator(self.seed, start, visit)
        if random.random_sample() < self.short_seq_prob:
            length = min(length, random.randint(2, self.longest + 1))
        return self._mask(self._read(start, start + length), start, random)

    def _special_id(self, tokenizer: Any, *names: str) -> int:
        """The id of the first of these special tokens that the tokenizer has."""
        for name in names:
            if (found := getattr(tokenizer, f"{name}_token_id", None)) is not None:
                return found
        has = "there is no tokenizer" if tokenizer is None else f"{type(tokenizer).__name__} has none"
        raise ConfigError(
            f"{type(self).__name__} needs a {names[0]}_token, but {has}. "
            "Set tokenization.tokenizer to that of the model."
        )
