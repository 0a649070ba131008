"""Sentences, or pairs of them, with a class or a score each."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from libai.data import labels
from libai.data.classes import NamedClasses
from libai.data.structures import Instance, instance_from_arrays, padded
from libai.data.tables import Columns, Table, read_table
from libai.errors import ConfigError
from libai.files import as_text
from libai.runtime import flow
from libai.tokenizer import PreTrainedTokenizer
from libai.utils.checks import check_count
from libai.utils.logger import log_first_n
from libai.utils.text_files import PathLike

logger = logging.getLogger(__name__)

# GLUE's own files and their copies on the Hugging Face hub. Pairs come first, since QNLI has a "sentence".
_USUAL_COLUMNS = (
    ("#1 String", "#2 String", "Quality"),
    ("sentence1", "sentence2", "gold_label"),
    ("sentence1", "sentence2", "label"),
    ("sentence1", "sentence2", "score"),
    ("question1", "question2", "is_duplicate"),
    ("question1", "question2", "label"),
    ("question", "sentence", "label"),
    ("premise", "hypothesis", "label"),
    ("sentence", "label"),
    ("text", "label"),
)
# CoLA has no header: a source, the label, the author's mark and the sentence.
_COLA_ROW, _COLA_COLUMNS = re.compile(r"[\w-]+\t[01]\t[*?]*\t", re.ASCII), (3, 1)


def read_labelled(path: PathLike, columns: Columns | None = None, quoted: bool | None = None) -> Table:
    """A file's one or two columns of text, then its labels."""
    if columns is None:
        return read_table(path, [_COLA_COLUMNS] if _is_cola(path) else _USUAL_COLUMNS, quoted)
    if not isinstance(columns, Sequence) or isinstance(columns, str) or len(columns) not in (2, 3):
        raise ConfigError(f"columns={columns!r} must be [text, label] or [text, second text, label].")
    return read_table(path, [tuple(columns)], quoted)


def _is_cola(path: PathLike) -> bool:
    try:
        if not (file := Path(os.path.expanduser(path))).is_file():
            return False
        with as_text(file.open("rb"), errors="replace") as stream:
            return bool(_COLA_ROW.match(stream.read(100)))
    except (OSError, TypeError):  # read_table has the words for these
        return False


def read_label_names(path: PathLike, columns: Columns | None = None, quoted: bool | None = None) -> list[str]:
    """The classes of a training file in sorted order, to give as `label_names` to all data sets of a run."""
    return labels.distinct_labels(read_labelled(path, columns, quoted))


class LabelledTextDataset(NamedClasses, flow.utils.data.Dataset):
    """Samples of `input_ids`, `attention_mask`, `tokentype_ids` and `labels`, padded to `max_seq_length`.

    `columns` is [text, label] or [text, second text, label]; by default those of GLUE. A label's class is its
    place in `label_names`, or without those the number itself. With `regression` it is a real value.
    `max_rows` keeps so many rows, evenly spread over the file.
    """

    deterministic = True

    def __init__(
        self,
        path: PathLike,
        tokenizer: PreTrainedTokenizer,
        max_seq_length: int = 128,
        columns: Columns | None = None,
        label_names: Iterable[str] | None = None,
        regression: bool = False,
        max_rows: int | None = None,
        quoted: bool | None = None,
    ) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizer):
            raise ConfigError(
                f"LabelledTextDataset got tokenizer={tokenizer!r}. Give it a PreTrainedTokenizer, or a "
                "`tokenization` section in the config."
            )
        max_seq_length = check_count("max_seq_length", max_seq_length, 1)
        if max_rows is not None:
            check_count("max_rows", max_rows, 1)
        if isinstance(label_names, str) or (regression and label_names is not None):
            raise ConfigError(
                f"label_names={label_names!r} must be a list of classes, or null for regression."
            )
        self.tokenizer, self.max_seq_length = tokenizer, max_seq_length
        self.label_names = None if label_names is None else [str(name) for name in label_names]

        table = read_labelled(path, columns, quoted)
        self.path, count = table.path, len(table.columns) - 1
        texts = [tuple(table.text(row, column) for column in range(count)) for row in table.rows]
        for row, text in zip(table.rows, texts, strict=True):
            if not any(text):
                raise table.error(row, "there is no text. Fill the row or remove it.")
        values = labels.real_values(table) if regression else labels.class_numbers(table, self.label_names)
        size = min(max_rows or len(texts), len(texts))
        kept = np.arange(size) * len(texts) // size
        self.texts, self.labels = [texts[index] for index in kept], values[kept]
        if not regression and (lost := np.setdiff1d(values, self.labels)).size:  # as where classes alternate
            name = self.label_names[lost[0]] if self.label_names else str(lost[0])
            logger.warning(
                f"max_rows={max_rows} keeps no row of {self.path} with the label {name!r}. Shuffle the file, or "
                "keep more rows."
            )

        logger.info("%s: %d of %d rows, columns %s", self.path, size, len(texts), list(table.columns))

    @functools.cached_property
    def fingerprint(self) -> str:
        content = [self.texts, self.labels.tolist(), self.max_seq_length, self.tokenizer.fingerprint]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Instance:
        texts, length = self.texts[index], self.max_seq_length
        fields = self.tokenizer.encode_inputs(*texts)
        if len(fields["input_ids"]) > length:
            message = f"{self.path} has rows of more than max_seq_length={length} tokens; their ends are cut."
            log_first_n(logging.WARNING, message, key="message")
            fields = self.tokenizer.encode_inputs(*texts, max_length=length)
        fillers = {"input_ids": self.tokenizer.pad_token_id or 0}
        inputs = {name: padded(values, length, fillers.get(name, 0)) for name, values in fields.items()}
        return instance_from_arrays(inputs, {"labels": np.array(self.labels[index])})
