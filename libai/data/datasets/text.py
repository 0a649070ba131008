"""Windows of tokens from any text file or folder, for language modelling."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from libai.data.structures import DistTensorData, Instance
from libai.data.token_cache import load_tokens
from libai.errors import ConfigError, DataError
from libai.runtime import flow
from libai.tokenizer import PreTrainedTokenizer
from libai.tokenizer.text_files import PathLike, TextFile

_UNSCORED = -100


class TextDataset(flow.utils.data.Dataset):
    """Samples of `input_ids` and `labels`, the next token at each place.

    `path=None` is the language reference that comes with Python. The last `validation_fraction` of the
    tokens is the "validation" split and the rest is "train". A window starts every `stride` tokens, by
    default `max_seq_length`. "train" has full windows only; the others pad their last one. "validation"
    scores every token after its first exactly once, also where windows overlap.
    """

    deterministic = True

    def __init__(
        self,
        path: PathLike | None,
        tokenizer: PreTrainedTokenizer,
        max_seq_length: int,
        split: str = "train",
        validation_fraction: float = 0.1,
        stride: int | None = None,
    ) -> None:
        stride = max_seq_length if stride is None else stride
        _check_arguments(tokenizer, max_seq_length, split, validation_fraction, stride)
        self.tokenizer, self.max_seq_length, self.split, self.stride = (
            tokenizer,
            max_seq_length,
            split,
            stride,
        )
        ids, checksum = load_tokens(path, tokenizer)
        name = TextFile(None) if path is None else path
        if len(ids) == 0:
            raise DataError(f"The text in {name} is empty. Check the path.")
        cut = int(len(ids) * (1 - Fraction(str(validation_fraction))))
        start, stop = {"train": (0, cut), "validation": (cut, len(ids)), "all": (0, len(ids))}[split]
        self.tokens = ids[start:stop]
        self.fingerprint = f"{checksum[:16]}[{start}:{stop}]/{max_seq_length}/{stride}"

        needed = max_seq_length + 1 if split == "train" else 2
        if len(self.tokens) < needed:
            remedy = "lower max_seq_length" if split == "train" else "raise validation_fraction"
            raise DataError(
                f"The {split} split of {name} has {len(self.tokens)} of its {len(ids)} tokens "
                f"(validation_fraction={validation_fraction}), and one sample needs {needed}. "
                f"Use more text{'' if split == 'all' else ', or ' + remedy}."
            )
        spare = len(self.tokens) - 1 - max_seq_length  # labels beyond the first window
        self._length = 1 + (spare // stride if split == "train" else max(0, -(-spare // stride)))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Instance:
        index, length = range(self._length)[index], self.max_seq_length
        window = self.tokens[index * self.stride :][: length + 1]
        inputs, labels = np.zeros(length, np.int64), np.full(length, _UNSCORED, np.int64)
        inputs[: len(window) - 1], labels[: len(window) - 1] = window[:-1], window[1:]
        if self.split == "validation" and index > 0:
            labels[: length - self.stride] = _UNSCORED  # the window before scored these
        return Instance(
            input_ids=DistTensorData(flow.from_numpy(inputs)),
            labels=DistTensorData(flow.from_numpy(labels), placement_idx=-1),
        )


def _check_arguments(tokenizer: object, length: int, split: str, fraction: float, stride: int) -> None:
    if not isinstance(tokenizer, PreTrainedTokenizer):
        raise ConfigError(
            f"TextDataset got tokenizer={tokenizer!r}. Give it a PreTrainedTokenizer, such as "
            "ByteTokenizer(), or a `tokenization` section in the config."
        )
    if split not in ("train", "validation", "all"):
        raise ConfigError(f"split={split!r} must be 'train', 'validation' or 'all'.")
    for key, value in (("max_seq_length", length), ("stride", stride)):
        if not isinstance(value, int) or value < 1:
            raise ConfigError(f"{key}={value!r} must be a whole number, 1 or more.")
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise ConfigError(f"validation_fraction={fraction!r} must be a number from 0 to 1.")
    if split != "train" and stride > length:
        raise ConfigError(f"stride={stride} would skip tokens of the {split} split. Use at most {length}.")
