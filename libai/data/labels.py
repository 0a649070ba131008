"""A table's last column as class numbers or as real values."""

from __future__ import annotations

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from libai.data.tables import Row, Table
from libai.errors import ConfigError

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})", re.ASCII)  # 1,234 could also be a thousand
_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null"}


def _value(label: str) -> float | str:
    """What makes two labels equal: 1 is 1.0, and Positive is positive."""
    label = unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(label) or _DECIMAL_COMMA.fullmatch(label):
        return float(label.replace(",", "."))
    return label.casefold()


def _labels(table: Table, allowed: Sequence[float | str] = ()) -> list[tuple[Row, str, float | str]]:
    labels = [(row, text := table.text(row, -1), _value(text)) for row in table.rows]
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
    return np.array([value for _, _, value in labels], np.float32)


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
    once = [value for value, count in Counter(value for _, _, value in labels).items() if count == 1]
    if once and len(labels) >= 10 * len(first):
        row, text = first[once[0]]
        logger.warning("%s", table.error(row, f"no other row has the label {text!r}. Is it a slip?"))
    return [first[value][1] for value in sorted(first)]


def class_numbers(table: Table, label_names: Sequence[str] | None) -> np.ndarray:
    """Each label's place in `label_names`. Without those, the labels must be class numbers already."""
    if label_names is None:
        found = distinct_labels(table)
        numbers = {_value(name): int(name) for name in found if re.fullmatch(r"[0-9]{1,9}", name)}
        if len(numbers) < len(found):
            # Numbering them from this file alone would go wrong in a test set that lacks a class.
            raise ConfigError(
                f"The labels in {table.path} are not class numbers from 0. Give every data set of the run the "
                f"same label_names, such as {found[:20]}, or LazyCall(read_label_names) of the training file."
            )
    else:
        numbers = {_value(name.strip()): number for number, name in enumerate(label_names)}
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
