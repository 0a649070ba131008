"""The one engine of generation: greedy search, sampling and beam search, on a model's scores as NumPy arrays.

Every rank runs the same search, and takes each decision from rank 0.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from libai.errors import ConfigError
from libai.inference.arrays import Rows, as_on_rank_zero
from libai.inference.generator.generation_beam_search import BeamHypotheses
from libai.inference.options import Options
from libai.inference.rules import Rules
from libai.inference.sampling import best_token, log_softmax

Step = list[int | None]
T = TypeVar("T")


class Scorer(Protocol):
    """What a search needs of a model."""

    def __call__(self, rows: Rows) -> np.ndarray:
        """Scores [rows, vocabulary] of the next token. Each row is one token longer than at the last call."""

    def reorder(self, parents: list[int]) -> None:
        """At the next call, row i will continue what was row `parents[i]` of the same prompt."""


class _Candidate(NamedTuple):
    parent: int  # the row that it continues
    token: int
    total: float  # the summed log-probability of its new tokens


class Search:
    """One search from `prompts`. Making it checks the options; the model runs only when `steps` is read.

    An encoder-decoder's prompts are its decoder's first tokens, and `sources` its encoder's inputs. `padding`
    counts the pad tokens that each prompt begins with.
    """

    def __init__(
        self,
        options: Options,
        prompts: Rows,
        sources: Rows | None = None,
        padding: Sequence[int] | None = None,
    ) -> None:
        self.options = options
        self.rows_per_prompt = options.num_beams if options.num_beams > 1 else options.num_return_sequences
        self._rows = [list(row) for row in self.for_each_row(prompts)]
        self.limits = np.array([self._limit(row) for row in self._rows], np.int64)  # in new tokens
        self._rules = Rules(
            options,
            self._rows,
            self.rows_per_prompt,
            self.limits,
            np.array(self.for_each_row(padding or [0] * len(prompts))),
            self.for_each_row(sources or prompts),
        )

    def for_each_row(self, of_each_prompt: Sequence[T]) -> list[T]:
        """A prompt has a row in the model's batch for each of its beams or samples."""
        return [item for item in of_each_prompt for _ in range(self.rows_per_prompt)]

    def _limit(self, prompt: Sequence[int]) -> int:
        if self.options.max_new_tokens is not None:
            return self.options.max_new_tokens
        assert self.options.max_length is not None
        if len(prompt) >= self.options.max_length:
            raise ConfigError(
                f"A prompt has {len(prompt)} tokens, which leaves no room under max_length="
                f"{self.options.max_length}. Raise it, or give max_new_tokens instead."
            )
        return self.options.max_length - len(prompt)

    def steps(self, scorer: Scorer) -> Iterator[Step]:
        """Each step's token for each of a prompt's `num_return_sequences` texts; None once a text has ended.

        Beams are only known at the end, so their steps all come then.
        """
        self._rules.start_clock()
        if self.options.num_beams == 1:
            yield from self._draw(scorer)
        elif self.limits.any():
            texts = self._search_beams(scorer)
            for place in range(max(map(len, texts))):
                yield [text[place] if place < len(text) else None for text in texts]

    def _draw(self, scorer: Scorer) -> Iterator[Step]:
        rows, options, live = self._rows, self.options, self.limits > 0
        # A generator of its own for each row, so that its text does not depend on the other prompts.
        numbers = (divmod(row, self.rows_per_prompt) for row in range(len(rows)))
        seeds = ([prompt, sample] if sample else [prompt] for prompt, sample in numbers)
        rngs = [np.random.default_rng([options.seed, *seed]) for seed in seeds]
        count = 0
        while live.any():
            scores = self._rules.process(rows, scorer(rows))
            tokens = np.full(len(rows), options.filler_id, np.int64)
            tokens[live] = [options.sampling.choose(scores[row], rngs[row]) for row in np.flatnonzero(live)]
            tokens = as_on_rank_zero(tokens)
            yield [int(token) if going else None for token, going in zip(tokens, live, strict=True)]
            for row, token in zip(rows, tokens.tolist(), strict=True):
                row.append(token)
            count += 1
            live &= ~np.isin(tokens, options.eos_token_id) & (count < self.limits)
            if self._rules.has_criteria:
                live &= ~self._rules.stops(rows, scores)

    def _search_beams(self, scorer: Scorer) -> list[list[int]]:
        rows, options, width = self._rows, self.options, self.options.num_beams
        firsts = range(0, len(rows), width)  # each prompt's first row
        ended = {
            first: BeamHypotheses(width, options.length_penalty, options.early_stopping) for first in firsts
        }
        # A total of -inf marks a row that holds no beam. At first all rows of a prompt are equal, so one counts.
        totals = np.full(len(rows), -np.inf, np.float32)
        totals[firsts], count = 0, 0
        while searching := [first for first in firsts if totals[first] > -np.inf]:
            scores = self._rules.process(rows, log_softmax(scorer(rows)))
            count += 1
            candidates = {
                first: self._best_candidates(first, scores, totals, ended[first]) for first in searching
            }
            stopped = self._stopped([each for listed in candidates.values() for each in listed], rows, scores)
            following = [_Candidate(row, options.filler_id, -np.inf) for row in range(len(rows))]
            for first, listed in candidates.items():
                running, limit = [], int(self.limits[first])
                for place, each in enumerate(listed):
                    if each.token not in options.eos_token_id and count < limit and each not in stopped:
                        running.append(each)
                    elif place < width:  # a text ends only if it would also have been kept as a beam
                        ended[first].add([*rows[each.parent], each.token][-count:], each.total)
                if running and not ended[first].is_done(running[0].total, count, limit):
                    # Spare rows repeat the best beam, so that callbacks see only texts that they allowed.
                    spare = [running[0]._replace(total=-np.inf)] * width
                    following[first : first + width] = (running + spare)[:width]
            rows = [[*rows[each.parent], each.token] for each in following]
            totals = np.array([each.total for each in following], np.float32)
            parents = [each.parent for each in following]
            if parents != list(range(len(rows))) and totals.max() > -np.inf:
                scorer.reorder(parents)
        wanted = options.num_return_sequences
        if (fewest := min(map(len, ended.values()))) < wanted:
            raise ConfigError(
                f"num_return_sequences={wanted}, but the other options allow only {fewest} for one of the prompts."
            )
        return [tokens for each in ended.values() for _, tokens in each.beams[:wanted]]

    def _best_candidates(
        self, first: int, scores: np.ndarray, totals: np.ndarray, ended: BeamHypotheses
    ) -> list[_Candidate]:
        """The best continuations of one prompt's beams: enough that `num_beams` remain after those that end."""
        beams, vocabulary = slice(first, first + self.options.num_beams), scores.shape[1]
        with np.errstate(over="ignore"):
            sums = (scores[beams] + totals[beams, None]).ravel()
        if not (len(ended) and sums.max() == -np.inf):  # beams may run out of tokens once a text has ended
            best_token(sums)
        count = min(max(2, 1 + len(self.options.eos_token_id)) * self.options.num_beams, len(sums))
        places = np.sort(np.argpartition(sums, -count)[-count:])
        places = places[np.argsort(-sums[places], kind="stable")]
        agreed = as_on_rank_zero(np.stack([places, sums[places]], 1).astype(np.float64))
        return [
            _Candidate(first + int(place) // vocabulary, int(place) % vocabulary, total)
            for place, total in agreed.tolist()
            if total > -np.inf
        ]

    def _stopped(self, candidates: list[_Candidate], rows: Rows, scores: np.ndarray) -> set[_Candidate]:
        if not self._rules.has_criteria or not candidates:
            return set()
        texts = [[*rows[each.parent], each.token] for each in candidates]
        stops = self._rules.stops(texts, scores[[each.parent for each in candidates]])
        return {each for each, stop in zip(candidates, stops, strict=True) if stop}


def texts_of(steps: Sequence[Step], count: int) -> list[list[int]]:
    """The new tokens of each of the `count` texts."""
    return [[token for step in steps if (token := step[text]) is not None] for text in range(count)]
