"""A table's last column as class numbers or as real values."""

from __future__ import annotations

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from libai.data.odd_labels import MISSING_NUMBERS, odd_labels
from libai.data.tables import Row, Table
from libai.errors import ConfigError
from libai.utils.logger import log_first_n

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})", re.ASCII)  # 1,234 could also be a thousand
_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null"}


def label_key(label: str) -> float | str:
    """What makes two labels equal: 1 is 1.0, and Positive is positive."""
    label = unicodedata.normalize("NFKC", label.strip()).replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(label) or _DECIMAL_COMMA.fullmatch(label):
        return float(label.replace(",", "."))
    return label.casefold()


def _labels(table: Table, allowed: Sequence[float | str] = ()) -> list[tuple[Row, str, float | str]]:
    labels = [(row, text := table.text(row, -1), label_key(text)) for row in table.rows]
    for row, text, value in labels:
        if value in _MISSING and value not in allowed:
            raise table.error(row, f"the label is missing ({text!r}). Label the row or remove it.")
    *others, (row, _, last) = labels
    if re.fullmatch(r"(grand )?total:?|sum:?", table.text(row, 0).casefold()) and isinstance(last, float):
        total = sum(value for _, _, value in others if isinstance(value, float))
        if total and math.isclose(total, last, rel_tol=1e-3):
            raise table.error(row, "this is the sum of the rows above, and no sample. Remove it.")
    return labels


def real_values(table: Table) -> np.ndarray:
    labels = _labels(table)
    for row, text, value in labels:
        if isinstance(value, str) or abs(value) > np.finfo(np.float32).max:
            raise table.error(row, f"the label {text!r} is not a plain number. Write it as in 1234.5.")
    values = np.array([value for _, _, value in labels], np.float32)
    marked = np.isin(values, list(MISSING_NUMBERS))
    if 0 < 2 * marked.sum() < len(values):
        low, high = values[~marked].min(), values[~marked].max()
        far = (values < 2 * low - high) | (values > 2 * high - low) | ((values < 0) & (low >= 0))
        for index in np.flatnonzero(marked & far)[:1]:
            row, text, _ = labels[index]
            problem = f"the label {text!r} looks like a mark for a missing label, but counts as a score."
            _warn(table, row, f"{problem} Remove such rows if they have none.")
    return values


def _warn(table: Table, row: Row, problem: str) -> None:
    # A config reads its training file several times, for the model and for each data set.
    log_first_n(logging.WARNING, str(table.error(row, problem)), key="message")


def distinct_labels(table: Table) -> list[str]:
    """The labels in sorted order, numbers by their value. They must be all words or all whole numbers."""
    labels = _labels(table)
    words = 2 * sum(isinstance(value, str) for _, _, value in labels) > len(labels)
    first: dict[float | str, tuple[Row, str]] = {}
    for row, text, value in labels:
        if isinstance(value, str) != words:
            raise table.error(
                row,
                f"the label is {text!r}, but the others are {'words' if words else 'numbers'}. Mend the row, "
                "or list all classes in label_names.",
            )
        if isinstance(value, float) and not (math.isfinite(value) and value.is_integer()):
            raise table.error(row, f"the label {text!r} is no class. For scores, set regression=True.")
        first.setdefault(value, (row, text if isinstance(value, str) else str(int(value))))
    counts = Counter(first[value][1] for _, _, value in labels)
    rows = {name: row for row, name in first.values()}
    for name, problem in odd_labels(counts):
        _warn(table, rows[name], problem)
    return [first[value][1] for value in sorted(first)]


def class_numbers(table: Table, label_names: Sequence[str] | None) -> np.ndarray:
    """Each label's place in `label_names`. Without those, the labels must be class numbers already."""
    if label_names is None:
        found = distinct_labels(table)
        numbers = {label_key(name): int(name) for name in found if re.fullmatch(r"[0-9]{1,9}", name)}
        if len(numbers) < len(found):
            # Numbering them from this file alone would go wrong in a test set that lacks a class.
            raise ConfigError(
                f"The labels in {table.path} are not class numbers from 0. Give every data set of the run the "
                f"same label_names, such as {found[:20]}, or LazyCall(read_label_names) of the training file."
            )
    else:
        numbers = {label_key(name): number for number, name in enumerate(label_names)}
        if len(numbers) < len(label_names):
            raise ConfigError(f"label_names={list(label_names)} names a class twice.")
    labels = _labels(table, list(numbers))
    for row, text, value in labels:
        if value not in numbers:
            raise table.error(
                row,
                f"the label {text!r} is not one of {list(label_names or ())[:20]}. Mend the row, or add the "
                "class to label_names.",
            )
    return np.array([numbers[value] for _, _, value in labels], np.int64)
