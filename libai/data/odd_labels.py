"""Find the rare labels that are more likely a mark for "no label", or a slip of the hand, than a class."""

import difflib
import re
import statistics
from collections.abc import Iterator, Mapping

MISSING_NUMBERS = {-1, -9, -99, -100, -999, -9999, 99, 999, 9999}
_MISSING_WORDS = {
    *("", "na", "nan", "nil", "none", "null", "undefined", "unk", "unknown", "missing", "blank", "empty"),
    *("nolabel", "unlabeled", "unlabelled", "unsorted", "unclassified", "tbd", "todo", "value", "ref"),
    *("newfolder", "untitledfolder"),
}
_MOST_EXAMINED = 50  # of the rarest labels; comparing spellings is slow where there are thousands
_MOST_REPORTED = 3


def odd_labels(counts: Mapping[str, int]) -> list[tuple[str, str]]:
    """The suspect labels among `counts` (label -> number of samples), each with a sentence that says why."""
    if len(counts) < 2:
        return []
    rarest = sorted(counts, key=counts.__getitem__)[:_MOST_EXAMINED]
    found = [(label, reason) for label in rarest if (reason := next(_reasons(label, counts), None))]
    return found[:_MOST_REPORTED]


def _reasons(label: str, counts: Mapping[str, int]) -> Iterator[str]:
    count, total = counts[label], sum(counts.values())
    others = {name: number for name, number in counts.items() if name != label}
    usual, share = statistics.median(others.values()), f"{count} of {total} samples"
    if 2 * count <= usual and _marks_a_gap(label, others):
        yield (
            f"the label {label!r} ({share}) looks like a mark for a missing label, but counts as a class. "
            "Remove those samples if they have none."
        )
    common = [name for name, number in others.items() if number >= 5 * count]
    if meant := next((name for name in common if _spelt_alike(label, name)), None):
        yield f"the label {label!r} ({share}) is a class of its own. Is it a slip for {meant!r}?"
    numbers = [_whole(name) for name in others]
    if 5 * count <= usual and (own := _whole(label)) is not None and _stands_apart(own, numbers):
        yield f"the label {label!r} ({share}) is far from the other class numbers. Is it a slip?"
    if count == 1 and total >= 10 * len(counts):
        yield f"no other sample has the label {label!r}. Is it a slip?"


def _whole(label: str) -> int | None:
    return int(label) if re.fullmatch(r"-?[0-9]{1,18}", label) else None


def _letters(label: str) -> str:
    return "".join(filter(str.isalnum, label[:100].casefold()))


def _marks_a_gap(label: str, others: Mapping[str, int]) -> bool:
    if (number := _whole(label)) is None:
        return _letters(label) in _MISSING_WORDS and any(map(_letters, others))
    # 99 is an ordinary class beside 98, and -1 beside -2.
    return number in MISSING_NUMBERS and str(number - 1) not in others


def _spelt_alike(label: str, other: str) -> bool:
    first, second = _letters(label), _letters(other)
    if not first or not second or _whole(label) is not None:
        return False
    if first != second and re.sub(r"\d", "", first) == re.sub(r"\d", "", second):
        return False  # class_12 and class_13
    shortened = min(len(first), len(second)) >= 3 and (first.startswith(second) or second.startswith(first))
    swapped = len(first) >= 3 and sorted(first) == sorted(
        second
    )  # In a short word, that changes most letters.
    return shortened or swapped or difflib.SequenceMatcher(None, first, second).ratio() >= 0.75


def _stands_apart(number: int, others: list[int | None]) -> bool:
    """Whether the others are a run of consecutive numbers, and `number` does not continue it."""
    run = sorted(other for other in others if other is not None)
    consecutive = len(run) == len(others) and run[-1] - run[0] + 1 == len(run)
    return consecutive and not run[0] - 1 <= number <= run[-1] + 1
