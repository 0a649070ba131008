"""A stopwatch for users' hooks and scripts."""

from time import perf_counter


class Timer:
    """Runs from the moment that it is made, and counts only the time during which it is not paused."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start again from zero, running."""
        self._finished = 0.0  # seconds in the stretches that a pause has ended
        self._stretches = 1
        self._running_since: float | None = perf_counter()

    def pause(self) -> None:
        if self._running_since is None:
            raise ValueError("This Timer is already paused.")
        self._finished, self._running_since = self.seconds(), None

    def resume(self) -> None:
        if self._running_since is not None:
            raise ValueError("This Timer is not paused, so it cannot resume.")
        self._stretches += 1
        self._running_since = perf_counter()

    def is_paused(self) -> bool:
        return self._running_since is None

    def seconds(self) -> float:
        return self._finished + (0 if self._running_since is None else perf_counter() - self._running_since)

    def avg_seconds(self) -> float:
        """The mean length of the stretches from a start or a resume to the next pause."""
        return self.seconds() / self._stretches
