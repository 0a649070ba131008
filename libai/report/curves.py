"""metrics.json as curves that are small enough to draw."""

import itertools
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from libai.files import as_text

MAX_POINTS = 2000
MAX_CURVES = 200
_ROWS_AT_ONCE = 10_000


class Curve(NamedTuple):
    iterations: np.ndarray
    values: np.ndarray  # NaN where the run's value was not finite


def read_curves(path: Path) -> tuple[dict[str, Curve], list[str]]:
    """Each scalar's curve, and notes on what was left out."""
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    damaged, crowded = 0, False
    with as_text(path.open("rb"), errors="replace") as file:
        while lines := list(itertools.islice(file, _ROWS_AT_ONCE)):
            parsed = [(_row(line), line) for line in lines if not line.isspace()]
            # A line without an end is one that a live run is writing, or that a kill has torn.
            damaged += sum(row is None and line.endswith("\n") for row, line in parsed)
            rows = [row for row, _ in parsed if row is not None]
            iterations = np.array([row["iteration"] for row in rows], np.float64)
            for name in sorted(set().union(*rows) - {"iteration"}):
                if name in parts or len(parts) < MAX_CURVES:
                    parts[name].append(_points(iterations, [row.get(name, "") for row in rows]))
                else:
                    crowded = True
    curves = {name: _thinned(np.concatenate(parts.pop(name), axis=1)) for name in list(parts)}
    notes = [f"Lines of metrics.json that are not rows, and are left out: {damaged}."] * bool(damaged)
    notes += [f"Only the first {MAX_CURVES} scalars are drawn."] * crowded
    return {name: curve for name, curve in curves.items() if len(curve.values)}, notes


def _row(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return row if type(row["iteration"]) in (int, float) and abs(row["iteration"]) < 2**53 else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _points(iterations: np.ndarray, values: list[Any]) -> np.ndarray:
    """[iterations, values], where the value is a number or null."""
    if set(map(type, values)) != {float}:  # most columns need no sifting, which is slow
        kept = [i for i, value in enumerate(values) if value != "" and (value is None or _is_number(value))]
        iterations, values = iterations[kept], [values[i] for i in kept]
    return np.stack([iterations, np.array(values, np.float64)])


def _is_number(value: Any) -> bool:
    return type(value) is float or type(value) is int and abs(value) < 1e308


def _thinned(points: np.ndarray) -> Curve:
    """Both ends, and the lowest and highest of each stretch, so that a spike of one iteration still shows."""
    # If an iteration was written twice, the later row counts.
    iterations, last = np.unique(points[0, ::-1], return_index=True)
    values = points[1, ::-1][last]
    values[~np.isfinite(values)] = np.nan
    if len(values) <= MAX_POINTS:
        return Curve(iterations, values)
    width = math.ceil(len(values) / (MAX_POINTS // 2 - 1))
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    highest = np.where(np.isnan(stretches), -np.inf, stretches).argmax(1)
    # argmin takes a NaN if there is one, which leaves a gap in the line.
    kept = np.unique([0, len(values) - 1, *(starts + stretches.argmin(1)), *(starts + highest)])
    return Curve(iterations[kept], values[kept])
