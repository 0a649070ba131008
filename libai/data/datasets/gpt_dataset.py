"""Next-token prediction on token files, for GPT and Llama."""

from __future__ import annotations

from typing import Any

from libai.data.data_utils import IndexedDataset
from libai.data.datasets.token_file import TokenFileDataset
from libai.data.structures import Instance, instance_from_arrays
from libai.utils.checks import check_count
from libai.utils.text_files import PathLike


class GPT2Dataset(TokenFileDataset):
    """Full windows over the documents laid end to end: `input_ids`, and in `labels` the token after each."""

    def __init__(
        self,
        name: str,
        tokenizer: Any,
        data_prefix: PathLike | None,
        indexed_dataset: IndexedDataset | None,
        max_num_samples: int | None,
        max_seq_length: int,
        seed: int = 1234,
    ) -> None:
        self.max_seq_length = check_count("max_seq_length", max_seq_length, 1)
        super().__init__(name, tokenizer, data_prefix, indexed_dataset, max_num_samples, seed)

    def _plan(self) -> int:
        self._start, stop = self.indexed_dataset.token_offsets(self._doc_idx[[0, -1]]).tolist()
        return max(0, stop - self._start - 1) // self.max_seq_length

    def _sample(self, piece: int, visit: int) -> Instance:
        start = self._start + piece * self.max_seq_length
        window = self._read(start, start + self.max_seq_length + 1)
        return instance_from_arrays({"input_ids": window[:-1]}, {"labels": window[1:].copy()})
