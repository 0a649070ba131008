"""Timelines as text, SVG and Chrome traces."""

import json
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from libai.pipeline.actions import Action, Schedule, Span

_NAMES = {
    "F": "forward",
    "B": "backward",
    "I": "input backward",
    "W": "weight gradients",
    "f": "send activations",
    "g": "send gradients",
}
# For a rank's odd and even chunks.
_COLOURS = {
    "F": ("#9ecae1", "#5aa2d4"),
    "B": ("#a1d99b", "#5cb567"),
    "I": ("#fdd08a", "#f5a640"),
    "W": ("#d4c6ec", "#ab93d8"),
    "f": ("#555555", "#555555"),
    "g": ("#555555", "#555555"),
}


def timeline_text(schedule: Schedule, spans: Sequence[Span], width: int) -> str:
    """A row per rank and a legend, in `width` columns. Actions are labelled where all labels fit."""
    end_time = max(span[3] for span in spans)
    margin = len(f"rank {schedule.ranks - 1} ")
    columns = max(width - margin - 1, 20)
    spans = [span for span in spans if span[3] > span[2]]
    shortest = min(end - start for _, action, start, end in spans if action[0] not in "fg")
    label_size = len(f"|{schedule.stages - 1}F{schedule.micro_batches - 1}")
    scale = label_size / shortest
    labelled = end_time * scale <= columns
    if not labelled:
        # A whole number of columns for the shortest action, where there is room, keeps equal actions equal.
        scale = (columns * shortest // end_time) / shortest or columns / end_time

    rows = [["."] * round(end_time * scale) for _ in range(schedule.ranks)]
    previous: list[Span | None] = [None] * schedule.ranks
    for span in spans:
        rank, action, start, end = span
        left, right = int(start * scale + 0.5), min(int(end * scale + 0.5), len(rows[rank]))
        if right <= left:
            continue
        before, previous[rank] = previous[rank], span
        partner = before[1] if before and before[2:] == (start, end) else None
        if action.kind in "fg":
            text = "~" * (right - left)
        elif labelled:
            text = (f"|{partner}&{action}" if partner else f"|{action}").ljust(right - left)
        else:
            text = ("&" if partner else action.kind) * (right - left)
        rows[rank][left:right] = text[: right - left]
    lines = [f"rank {rank}".ljust(margin) + "".join(row) + "|" for rank, row in enumerate(rows)]
    kinds = {span[1][0] for span in spans}
    legend = [f"{kind} {_NAMES[kind]}" for kind in "FBIW" if kind in kinds] + ["~ transfer"] * ("f" in kinds)
    key = "1F0 is stage 1, forward, micro-batch 0" if labelled else f"a column is {1 / scale:.3g} long"
    return "\n".join([*lines, f"{', '.join(legend)}, . idle; {key}"])


def timeline_svg(schedule: Schedule, spans: Sequence[Span], title: str) -> str:
    """A box per action, with its micro-batch inside where there is room; later chunks alternate in shade."""
    end_time = max(span[3] for span in spans)
    left, top, row = 64, 40, 28
    plot = min(max(22 * max(map(len, schedule.actions)) * 1.6, 800), 20_000)
    scale, bottom = plot / end_time, top + row * schedule.ranks
    shade = [schedule.owners[:stage].count(rank) % 2 for stage, rank in enumerate(schedule.owners)]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + plot + 24:.0f}" height="{bottom + 60}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="24" font-size="14">{escape(title)}</text>',
    ]
    for rank in range(schedule.ranks):
        y = top + rank * row
        parts.append(f'<text x="8" y="{y + 17}">rank {rank}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{plot:.1f}" height="{row - 2}" fill="#eeeeee"/>')
    previous: dict[int, tuple[float, float]] = {}
    for rank, action, start, end in spans:
        if end == start:
            continue
        x, y, size, height = left + start * scale, top + rank * row, (end - start) * scale, row - 2
        if previous.get(rank) == (start, end):  # the backward of a pair covers the forward's right half
            x, size = x + size / 2, size / 2
        previous[rank] = (start, end)
        parts.append(
            f'<rect x="{x:.2f}" y="{y}" width="{size:.2f}" height="{height}" stroke="white" '
            f'stroke-width="{min(size / 8, 1):.2f}" fill="{_COLOURS[action.kind][shade[action.stage]]}">'
            f"<title>{action}: {start:g} to {end:g}</title></rect>"
        )
        if action.kind not in "fg" and size > 7 * len(str(action.micro_batch)) + 5:
            parts.append(f'<text x="{x + 4:.1f}" y="{y + 17}">{action.micro_batch}</text>')
    for quarter in range(5):
        x = left + plot * quarter / 4
        parts.append(
            f'<text x="{x:.1f}" y="{bottom + 14}" text-anchor="middle">{end_time * quarter / 4:.4g}</text>'
        )
    legend = [(_COLOURS[kind][0], _NAMES[kind]) for kind in "FBIW"]
    for index, (colour, name) in enumerate([*legend, (_COLOURS["f"][0], "transfer"), ("#eeeeee", "idle")]):
        x = left + 130 * index
        parts.append(f'<rect x="{x}" y="{bottom + 32}" width="14" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{x + 19}" y="{bottom + 44}">{name}</text>')
    return "\n".join([*parts, "</svg>\n"])


def write_chrome_trace(path: str | os.PathLike, spans: Iterable[tuple[int, Action, float, float]]) -> None:
    """Write (rank, action, start, end) spans, in seconds on one clock, for Perfetto or chrome://tracing."""
    spans = list(spans)
    origin = min((start for _, _, start, _ in spans), default=0.0)
    events: list[dict] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": f"rank {rank}"}}
        for rank in sorted({span[0] for span in spans})
    ]
    for rank, action, start, end in spans:
        kind, stage, micro_batch = action
        events.append(
            {
                "ph": "X",
                "name": f"{stage}{kind}{micro_batch}",
                "cat": _NAMES[kind],
                "pid": 0,
                "tid": rank,
                "ts": (start - origin) * 1e6,
                "dur": (end - start) * 1e6,
                "args": {"stage": stage, "micro_batch": micro_batch},
            }
        )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")
