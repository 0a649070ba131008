"""Where a model's special tokens go around one text or a pair, and how the texts are cut to fit."""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenizers import Tokenizer, models


class Slot(NamedTuple):
    """One special token, or, with no id, the place of the next text."""

    token_id: int | None
    type_id: int


Frame = list[Slot]


def frames_of(post_processor: Any) -> tuple[Frame, Frame]:
    """The frames for one text and for a pair, found by running a `tokenizers` post-processor on one token."""
    probe = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    if post_processor is not None:
        probe.post_processor = post_processor
    single, pair = (
        [
            Slot(token_id if special else None, type_id)
            for token_id, type_id, special in zip(one.ids, one.type_ids, one.special_tokens_mask, strict=True)
        ]
        for one in (probe.encode("a"), probe.encode("a", "a"))
    )
    return single, pair


def fill(frame: Frame, texts: list[list[int]]) -> tuple[list[int], list[int]]:
    """Token ids and type ids."""
    ids: list[int] = []
    types: list[int] = []
    remaining = iter(texts)
    for token_id, type_id in frame:
        part = next(remaining) if token_id is None else [token_id]
        ids += part
        types += [type_id] * len(part)
    return ids, types


def truncate(texts: list[list[int]], room: int) -> list[list[int]]:
    """Cut the ends off one text or two, the longer first, as the `tokenizers` library does."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return [first[: room - shorter], second[:shorter]]
    return [first[:shorter], second[: room - shorter]]
