"""WikiText, joined and windowed as for the perplexities in transformers' guide."""

from __future__ import annotations

import numpy as np

from libai.data.structures import UNSCORED, Instance, instance_from_arrays, padded
from libai.errors import DataError
from libai.runtime import flow
from libai.tokenizer import PreTrainedTokenizer
from libai.utils.checks import check_count
from libai.utils.text_files import PathLike, find_text


class WikiTextDataset(flow.utils.data.Dataset):
    """Separate windows of `max_seq_length` tokens. The first token of each has no context, and is not scored.

    The hub's copy of WikiText has a row for each line, with its newline, and an empty row for a blank line.
    The guide joins those rows with two more newlines, which changes the tokens and so the perplexity.
    """

    deterministic = True

    def __init__(self, path: PathLike, tokenizer: PreTrainedTokenizer, max_seq_length: int = 1024) -> None:
        self.max_seq_length = check_count("max_seq_length", max_seq_length, 2)
        files = find_text(path) if path else []
        if len(files) != 1:
            raise DataError(f"path={path!r} must name one file of WikiText, such as wiki.test.raw.")
        rows = [line + "\n" if line.strip() else "" for line in files[0].lines()]
        self.tokens = tokenizer.encode_corpus("\n\n".join(rows))

    def __len__(self) -> int:
        return (len(self.tokens) + self.max_seq_length - 2) // self.max_seq_length

    def __getitem__(self, index: int) -> Instance:
        length = self.max_seq_length
        window: np.ndarray = self.tokens[range(len(self))[index] * length :][:length]
        return instance_from_arrays(
            {"input_ids": padded(window, length, 0)}, {"labels": padded(window[1:], length, UNSCORED)}
        )
