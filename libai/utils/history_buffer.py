"""The original LiBai's import path for the history of one scalar."""

from libai.utils import event_storage


class HistoryBuffer(event_storage.HistoryBuffer):
    """As the histories of an `EventStorage`, but by default it keeps as many values as the original's does."""

    def __init__(self, max_length: int = 1_000_000) -> None:
        super().__init__(max_length)
