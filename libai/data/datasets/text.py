"""Windows of tokens from any text file or folder, for language modelling."""

from __future__ import annotations

from fractions import Fraction

from libai.data.structures import UNSCORED, Instance, instance_from_arrays, padded
from libai.data.token_cache import load_tokens
from libai.errors import ConfigError, DataError
from libai.runtime import flow
from libai.tokenizer import PreTrainedTokenizer
from libai.utils.checks import check_count, check_probability
from libai.utils.text_files import PathLike, TextFile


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
        inputs, labels = padded(window[:-1], length, 0), padded(window[1:], length, UNSCORED)
        if self.split == "validation" and index > 0:
            labels[: length - self.stride] = UNSCORED  # the window before scored these
        return instance_from_arrays({"input_ids": inputs}, {"labels": labels})


def _check_arguments(tokenizer: object, length: int, split: str, fraction: float, stride: int) -> None:
    if not isinstance(tokenizer, PreTrainedTokenizer):
        raise ConfigError(
            f"TextDataset got tokenizer={tokenizer!r}. Give it a PreTrainedTokenizer, such as "
            "ByteTokenizer(), or a `tokenization` section in the config."
        )
    if split not in ("train", "validation", "all"):
        raise ConfigError(f"split={split!r} must be 'train', 'validation' or 'all'.")
    check_count("max_seq_length", length, 1)
    check_count("stride", stride, 1)
    check_probability("validation_fraction", fraction)
    if split != "train" and stride > length:
        raise ConfigError(f"stride={stride} would skip tokens of the {split} split. Use at most {length}.")
