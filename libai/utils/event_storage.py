"""The store that a run's scalars pass through on their way to the writers in `libai.utils.events`."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

_OPEN: list["EventStorage"] = []


def get_event_storage() -> "EventStorage":
    """The storage of the innermost `with EventStorage():` block."""
    if not _OPEN:
        raise RuntimeError(
            "get_event_storage() works only during training, or inside `with EventStorage():`."
        )
    return _OPEN[-1]


class HistoryBuffer:
    """The last `max_length` values of one scalar, and the mean of all that it has ever had."""

    def __init__(self, max_length: int = 10_000) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=max_length)
        self._count = 0
        self._sum = 0.0

    def update(self, value: float, iteration: int | None = None) -> None:
        self._recent.append((value, self._count if iteration is None else iteration))
        self._count += 1
        self._sum += value

    def latest(self) -> float:
        return self._recent[-1][0]

    def median(self, window_size: int) -> float:
        return float(np.median(self._last(window_size)))

    def avg(self, window_size: int) -> float:
        return float(np.mean(self._last(window_size)))

    def global_avg(self) -> float:
        return self._sum / self._count

    def values(self) -> list[tuple[float, int]]:
        """(value, iteration) pairs, oldest first."""
        return list(self._recent)

    def _last(self, count: int) -> list[float]:
        return [value for value, _ in islice(reversed(self._recent), max(count, 1))]


class EventStorage:
    """Scalars and images by name and iteration.

    The trainer sets `iter`, and `samples` and `tokens`, the totals consumed so far.
    """

    def __init__(self, start_iter: int = 0) -> None:
        self.start_iter = start_iter
        self.iter = start_iter
        self.samples = 0
        self.tokens = 0
        self.outputs: dict[str, None] = {}  # the names of the model's outputs, in order
        self._histories: dict[str, HistoryBuffer] = {}
        self._latest: dict[str, tuple[float, int]] = {}
        self._smoothed: dict[str, bool] = {}
        self._evaluated: set[str] = set()
        self._evaluation: tuple[int, dict[str, float]] | None = None
        # Bounded because only rank 0 has a writer to take them away.
        self._images: deque[tuple[str, Any, int]] = deque(maxlen=256)
        self._prefix = ""

    def put_scalar(self, name: str, value: Any, smoothing_hint: bool = True) -> None:
        """Record a number for this iteration. With `smoothing_hint`, writers show a window's median."""
        name, value = self._prefix + name, float(value)
        if self._smoothed.setdefault(name, smoothing_hint) != smoothing_hint:
            raise ValueError(
                f"The scalar {name!r} was first stored with smoothing_hint={not smoothing_hint}. "
                "Keep that hint, or use another name."
            )
        if name not in self._histories:
            self._histories[name] = HistoryBuffer()
        self._histories[name].update(value, self.iter)
        self._latest[name] = (value, self.iter)

    def put_scalars(self, *, smoothing_hint: bool = True, **scalars: Any) -> None:
        for name, value in scalars.items():
            self.put_scalar(name, value, smoothing_hint)

    def put_evaluation(self, results: Mapping[str, float]) -> None:
        """Record an evaluation. A name that training also logs, such as `lm_loss`, gets `eval/` before it."""
        for name, value in results.items():
            if name in self._histories and name not in self._evaluated:
                name = f"eval/{name}"
            self._evaluated.add(name)
            self.put_scalar(name, value, smoothing_hint=False)
        self._evaluation = (self.iter, {**(self.evaluation() or {}), **results})

    def evaluation(self) -> dict[str, float] | None:
        """The results of this iteration's evaluation under the evaluator's names, if there was one."""
        if self._evaluation is not None and self._evaluation[0] == self.iter:
            return self._evaluation[1]
        return None

    def put_image(self, img_name: str, img_tensor: Any) -> None:
        """Queue a [channels, height, width] image for TensorBoard: floats in [0, 1], or uint8."""
        self._images.append((self._prefix + img_name, img_tensor, self.iter))

    def take_images(self) -> list[tuple[str, Any, int]]:
        """Remove and return the queued (name, image, iteration) triples."""
        images = list(self._images)
        self._images.clear()
        return images

    def history(self, name: str) -> HistoryBuffer:
        if name not in self._histories:
            raise KeyError(f"No scalar is named {name!r}; the storage has {sorted(self._histories)}.")
        return self._histories[name]

    def histories(self) -> dict[str, HistoryBuffer]:
        return self._histories

    def latest(self) -> dict[str, tuple[float, int]]:
        """Each scalar's newest (value, iteration)."""
        return self._latest

    def smoothing_hints(self) -> dict[str, bool]:
        return self._smoothed

    def latest_with_smoothing_hint(self, window_size: int = 20) -> dict[str, tuple[float, int]]:
        """As `latest`, with the median of the last `window_size` values for scalars that want smoothing."""
        return {
            name: (self._histories[name].median(window_size) if self._smoothed[name] else value, iteration)
            for name, (value, iteration) in self._latest.items()
        }

    def step(self) -> None:
        self.iter += 1

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Put `name/` before the names recorded in this block."""
        outer = self._prefix
        self._prefix = f"{outer}{name.rstrip('/')}/"
        try:
            yield
        finally:
            self._prefix = outer

    def __enter__(self) -> "EventStorage":
        _OPEN.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _OPEN.remove(self)
