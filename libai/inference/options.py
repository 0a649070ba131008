"""The options of a search for tokens, under transformers' names and with their meanings."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from libai import parallel
from libai.config.nodes import nearest
from libai.errors import ConfigError
from libai.inference.sampling import Sampling
from libai.utils.checks import check_count
from libai.utils.logger import log_first_n

SAMPLING = "temperature", "top_k", "top_p", "typical_p"
# Options that LiBai does not have. Configs list them with the value that switches them off, which is accepted.
NOT_BUILT: dict[str, tuple[Any, str]] = {
    "num_beam_groups": (1, "For varied texts, sample with num_return_sequences."),
    "diversity_penalty": (0, "For varied texts, sample with num_return_sequences."),
    "force_words_ids": (None, "prefix_allowed_tokens_fn can restrict the tokens of each step."),
    "constraints": (None, "prefix_allowed_tokens_fn can restrict the tokens of each step."),
    "output_scores": (False, "A callable in logits_processor sees the scores of each step."),
}
_LEAST = dict(max_new_tokens=0, max_length=1, min_new_tokens=0, min_length=0, seed=0, num_beams=1)
_LEAST |= dict(num_return_sequences=1, no_repeat_ngram_size=0, encoder_no_repeat_ngram_size=0)
_LEAST |= dict(bos_token_id=0, pad_token_id=0, decoder_start_token_id=0, forced_bos_token_id=0)


@dataclass
class Options:
    """Checked when made. docs/generation.md has a line on each."""

    max_new_tokens: int | None = None
    max_length: int | None = None  # this and min_length count the prompt too
    min_new_tokens: int = 0
    min_length: int = 0
    max_time: float | None = None
    stopping_criteria: Sequence[Callable[..., Any]] = ()

    do_sample: bool | None = None  # None samples if one of the next four is given
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    seed: int = 0

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    num_return_sequences: int = 1

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    exponential_decay_length_penalty: Sequence[float] | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Any = ()  # an id or several; kept as a tuple
    prefix_allowed_tokens_fn: Callable[..., Any] | None = None
    logits_processor: Sequence[Callable[..., Any]] = ()
    remove_invalid_values: bool = False
    renormalize_logits: bool = False

    bos_token_id: int | None = None
    pad_token_id: int | None = None
    eos_token_id: Any = ()  # an id or several; kept as a tuple
    decoder_start_token_id: int | None = None
    use_cache: bool = True

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        if self.max_length is not None and self.max_new_tokens is not None:
            raise ConfigError(
                f"max_length={self.max_length} and max_new_tokens={self.max_new_tokens} both limit the length. "
                "Give one of them."
            )
        self.eos_token_id = end_ids(self.eos_token_id)
        self.forced_eos_token_id = token_ids("forced_eos_token_id", self.forced_eos_token_id)
        check_number("length_penalty", self.length_penalty)
        check_number("repetition_penalty", self.repetition_penalty, above=0)
        if self.max_time is not None:
            check_number("max_time", self.max_time, above=0)
        if self.early_stopping not in (True, False, "never"):
            raise ConfigError(f"early_stopping={self.early_stopping!r} must be True, False or 'never'.")
        for name in "logits_processor", "stopping_criteria":
            if not isinstance(given := getattr(self, name), list | tuple) or not all(map(callable, given)):
                raise ConfigError(f"{name}={given!r} must be a list of callables of (input_ids, scores).")
        self.sampling = self._sampling()
        self._check_mode()

    def _sampling(self) -> Sampling:
        given = {name: value for name in SAMPLING if (value := getattr(self, name)) is not None}
        sampling = Sampling(**{"temperature": 1.0, **given} if self.do_sample else given)
        if self.do_sample is None or self.do_sample:
            return sampling
        if given and parallel.is_main_process():
            message = f"{', '.join(given)} has no effect without do_sample=True; the search does not sample."
            log_first_n(logging.WARNING, message, key="message")
        return Sampling()

    def _check_mode(self) -> None:
        if self.sampling.temperature and self.num_beams > 1:
            raise ConfigError(
                f"Sampling (do_sample, {', '.join(SAMPLING)}) does not go with num_beams={self.num_beams}: "
                "LiBai has no beam sampling. Drop one of the two."
            )
        if not self.sampling.temperature and self.num_return_sequences > self.num_beams:
            raise ConfigError(
                f"num_return_sequences={self.num_return_sequences} needs at least as many beams, not "
                f"num_beams={self.num_beams}, or else do_sample=True."
            )

    @property
    def start_id(self) -> int | None:
        """The first token of an encoder-decoder's decoder."""
        return self.bos_token_id if self.decoder_start_token_id is None else self.decoder_start_token_id

    @property
    def filler_id(self) -> int:
        """What follows the end of a row while other rows go on."""
        return next(iter(self.eos_token_id), 0) if self.pad_token_id is None else self.pad_token_id


NAMES = tuple(field.name for field in dataclasses.fields(Options))


def read_options(given: Mapping[str, Any]) -> Options:
    """Keywords as `Options`. None stands for the default, and whatever is not an option is refused by name."""
    for name, value in given.items():
        if name in NOT_BUILT:
            off, remedy = NOT_BUILT[name]
            if value not in (None, off):
                raise ConfigError(f"LiBai's generation does not have {name}={value!r:.60}. {remedy}")
        elif name not in NAMES:
            close = nearest(name, NAMES, cutoff=0.8)
            hint = f"Did you mean {close}?" if close else f"These are: {', '.join(NAMES)}."
            raise ConfigError(f"{name} is not an option of LiBai's generation. {hint}")
    return Options(**{name: value for name, value in given.items() if name in NAMES and value is not None})


def token_ids(name: str, ids: Any) -> tuple[int, ...]:
    """One id, or any collection of ids, as a tuple."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    listed = list(ids) if isinstance(ids, Iterable) else [ids]
    if not all(isinstance(each, Integral) and int(each) >= 0 for each in listed):
        raise ConfigError(f"{name}={ids!r} must be a token id, or a list of ids.")
    return tuple(map(int, listed))


def end_ids(ids: Any) -> tuple[int, ...]:
    """`token_ids` of the end tokens. Tokenizers and configs write None or -1 for one that they lack."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    return token_ids("eos_token_id (stop_ids)", [each for each in listed if each not in (None, -1)])


def check_number(name: str, value: Any, above: float = -np.inf) -> float:
    if not isinstance(value, Real) or not above < float(value) < np.inf:
        raise ConfigError(f"{name}={value!r} must be a number{f' above {above}' * (above > -np.inf)}.")
    return float(value)
