"""How a search runs a model that mixes in `Generator`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from libai.config.names import parameters, takes_any_keyword
from libai.inference.arrays import Rows, to_tensor
from libai.inference.scoring import ModelScorer, last_scores, scorer_for
from libai.layers.adopt import map_tensors
from libai.layers.kv_cache import KeyValueCache, select_rows
from libai.runtime import flow, nn


def keywords_for(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `keywords` that `function` takes."""
    names = keywords if takes_any_keyword(function) else parameters(function)
    return {name: value for name, value in keywords.items() if name in names}


def repeat_rows(value: Any, batch: int, copies: int) -> Any:
    """`value`, with each row repeated in all of its tensors that have `batch` rows."""
    rows = np.arange(batch).repeat(copies)
    return map_tensors(lambda x: select_rows(x, rows) if tuple(x.shape)[:1] == (batch,) else x, value)


def forget_past(model: Any) -> None:
    """Empty the attribute `past_key_values`, in which a model of the original's style keeps an entry per layer."""
    if (past := getattr(model, "past_key_values", None)) is not None:
        model.past_key_values = [None] * (len(past) if isinstance(past, Sized) else model.cfg.hidden_layers)


@contextlib.contextmanager
def leaving_no_state(model: Any) -> Iterator[None]:
    """A past that stayed on the model, also after an error, would be taken for the next prompt's."""
    try:
        yield
    finally:
        forget_past(model)
        if hasattr(model, "encoder_states"):
            model.encoder_states = None


class PreparedScorer(ModelScorer):
    """Calls `forward` with what the model's `prepare_inputs_for_generation` makes of the ids and `keywords`."""

    def __init__(self, model: Any, keywords: Mapping[str, Any], has_encoder: bool, use_cache: bool) -> None:
        super().__init__(model)
        self._has_encoder, self._use_cache = has_encoder, use_cache
        self._keywords = {"past": None, **keywords, "use_cache": use_cache}

    def next_scores(self, rows: Rows) -> np.ndarray:
        model, prepare = self.model, self.model.prepare_inputs_for_generation
        fields = prepare(to_tensor(np.array(rows, np.int64)), **keywords_for(prepare, self._keywords))
        with self.checking_ids(fields):
            outputs = model(**fields)
        scores = last_scores(model, outputs)
        self._keywords = model._update_model_kwargs_for_generation(
            outputs, self._keywords, is_encoder_decoder=self._has_encoder
        )
        if not self._use_cache:
            self._drop_past()
        return scores

    def reorder(self, parents: list[int]) -> None:
        if (past := self._keywords.get("past")) is None:
            return
        reorder = getattr(self.model, "_reorder_cache", None)
        if reorder is None and isinstance(past, KeyValueCache):
            past.reorder(parents)
            return
        if reorder is None:
            self.warn_of_no_reordering("Give it a method _reorder_cache(beam_idx).")
            self._drop_past()
            return
        beam_idx = to_tensor(np.array(parents, np.int64))
        reordered = reorder(past, beam_idx) if len(parameters(reorder)) > 1 else reorder(beam_idx)
        attribute = getattr(self.model, "past_key_values", None)
        if reordered is None:  # the model has reordered in place, or assigned to its attribute
            reordered = past if attribute is None or attribute[-1] is None else attribute
        elif attribute is past:  # `forward` may read the attribute, whatever `past` is
            self.model.past_key_values = reordered
        self._keywords["past"] = reordered

    def _drop_past(self) -> None:
        self._keywords["past"] = None
        forget_past(self.model)


class UnpaddedScorer:
    """For LiBai's own models, which take rows without padding. `kept` marks the tokens of the padded prompts."""

    def __init__(self, model: nn.Module, kept: np.ndarray, sources: Rows | None, use_cache: bool) -> None:
        self._kept = kept
        self._scorer = scorer_for(model, getattr(model, "max_positions", None), sources, use_cache=use_cache)

    def reorder(self, parents: list[int]) -> None:
        self._scorer.reorder(parents)

    def __call__(self, rows: Rows) -> np.ndarray:
        ids, width = np.array(rows), self._kept.shape[1]
        return self._scorer(
            [[*row[:width][kept], *row[width:]] for row, kept in zip(ids, self._kept, strict=True)]
        )


def with_one_more(mask: flow.Tensor, repeat_last: bool = False) -> flow.Tensor:
    """A tensor [batch, length] with a column for the new token: ones, or a copy of its last column."""
    last = mask[:, -1:]
    return flow.cat([mask, last if repeat_last else flow.ones_like(last)], dim=1)
