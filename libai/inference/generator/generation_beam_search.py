"""The bookkeeping of beam search: which texts have ended, and whether a better one can still come."""

from collections.abc import Sequence
from dataclasses import dataclass


class BeamHypotheses:
    """The best `num_beams` ended texts of one prompt, best first, as (score, new tokens).

    A text's score is its summed log-probability over `number of new tokens ** length_penalty`.
    """

    def __init__(self, num_beams: int, length_penalty: float, early_stopping: bool | str) -> None:
        self.num_beams, self.length_penalty, self.early_stopping = num_beams, length_penalty, early_stopping
        self.beams: list[tuple[float, list[int]]] = []

    def __len__(self) -> int:
        return len(self.beams)

    def add(self, tokens: Sequence[int], sum_logprobs: float) -> None:
        self.beams.append((sum_logprobs / len(tokens) ** self.length_penalty, list(tokens)))
        self.beams = sorted(self.beams, key=lambda beam: -beam[0])[: self.num_beams]

    def is_done(self, best_sum_logprobs: float, length: int, max_length: int | None = None) -> bool:
        """Whether to give up the running beams, the best of which has `length` new tokens.

        `early_stopping=True` does so once enough texts have ended. False waits until the best running beam would
        not be kept if it ended now, and "never" until it could not be kept at any length up to `max_length`.
        """
        if len(self) < self.num_beams:
            return False
        if self.early_stopping == "never":
            length = max_length if max_length and self.length_penalty > 0 else length
        elif self.early_stopping:
            return True
        return best_sum_logprobs / length**self.length_penalty <= self.beams[-1][0]


@dataclass
class BeamSearchScorer:
    """The settings that `Generator.beam_search` takes. It keeps a `BeamHypotheses` for each prompt itself."""

    batch_size: int
    num_beams: int
    length_penalty: float = 1.0
    do_early_stopping: bool | str = False
    num_beam_hyps_to_keep: int = 1
    num_beam_groups: int = 1
