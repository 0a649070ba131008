"""Run a model on growing rows of tokens, for the scores of each row's next token."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from libai import parallel
from libai.errors import ModelError
from libai.layers.step import StepContext
from libai.models import BertForPreTraining, RobertaForPreTraining
from libai.models.contract import raise_faults, run_model
from libai.parallel import shards
from libai.runtime import flow, nn

Rows = Sequence[Sequence[int]]


def is_encoder_decoder(model: nn.Module) -> bool:
    return hasattr(model, "encode") and hasattr(model, "next_scores")


def scorer_for(model: nn.Module, context: int | None, sources: Rows | None) -> Callable[[Rows], np.ndarray]:
    """A function from rows, each one token longer than at the last call, to scores [rows, vocabulary]."""
    if isinstance(model, BertForPreTraining | RobertaForPreTraining):
        raise ModelError(
            f"{type(model).__name__} scores masked tokens, not the next one, so it cannot continue a prompt. "
            "Use a model such as GPT-2, Llama or T5."
        )
    # An inherited `next_scores` knows nothing of what a subclass's own `forward` does.
    nearest = next(vars(c) for c in type(model).__mro__ if {"forward", "next_scores"} & vars(c).keys())
    if sources is not None or "next_scores" in nearest:
        return _CachedScorer(model, context, sources)
    return lambda rows: np.stack([_scores_by_forward(model, _window(row, context)) for row in rows])


class _CachedScorer:
    def __init__(self, model: nn.Module, context: int | None, sources: Rows | None) -> None:
        self._model, self._context, self._sources = model, context, sources
        self._cache: Any = None
        self._encoded: Any = None
        self._mask = np.ones((0, 0), bool)

    def __call__(self, rows: Rows) -> np.ndarray:
        if self._context is not None and max(map(len, rows)) > self._context:
            # The window has moved, so every position in it is new.
            rows, self._cache = [_window(row, self._context) for row in rows], None
        first = self._cache is None
        if first:
            ids, self._mask = _pad(rows, left=True)
            positions = np.maximum(self._mask.cumsum(1) - 1, 0)
        else:
            ids, positions = np.array([row[-1:] for row in rows]), np.array([[len(row) - 1] for row in rows])
            self._mask = np.concatenate([self._mask, np.ones((len(rows), 1), bool)], 1)
        fields = {"input_ids": _place(ids)}
        with StepContext(fields).activate() as micro:
            if self._sources is not None and self._encoded is None:
                source_ids, source_mask = _pad(self._sources, left=False)
                fields["encoder_input_ids"] = _place(source_ids)
                self._encoded = self._model.encode(fields["encoder_input_ids"], _place_mask(source_mask))
            extra = () if self._sources is None else (self._encoded,)
            scores, self._cache = self._model.next_scores(
                fields["input_ids"], _place(positions), _place_mask(self._mask), self._cache, *extra
            )
        if first:  # later tokens come from the model's own scores, and so are in its vocabulary
            raise_faults(micro.faults, [fields])
        return _read(scores)


def _scores_by_forward(model: nn.Module, row: Sequence[int]) -> np.ndarray:
    outputs = run_model(model, {"input_ids": _place(np.array([row]))})
    scores = outputs.get("prediction_scores")
    if scores is None or scores.ndim != 3:
        shapes = {key: tuple(getattr(value, "shape", ())) for key, value in outputs.items()}
        raise ModelError(
            "Generation needs a language model, whose output prediction_scores is [batch, length, "
            f"vocabulary], but {type(model).__name__} gave {shapes}."
        )
    return _read(scores[:, -1:])[0, 0]


def _window(row: Sequence[int], context: int | None) -> Sequence[int]:
    return row if context is None else row[-context:]


def _pad(rows: Rows, left: bool) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max())[:: -1 if left else 1] < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask


def _place(values: np.ndarray) -> flow.Tensor:
    local = flow.from_numpy(np.ascontiguousarray(values))
    return shards.from_local(local, values.shape, parallel.get_layer_placement(0), parallel.sbp())


def _place_mask(mask: np.ndarray) -> flow.Tensor | None:
    return None if mask.all() else _place(mask)


def _read(scores: flow.Tensor) -> np.ndarray:
    if scores.dtype != flow.float32:
        scores = scores.to(flow.float32)
    return shards.read_local(scores) if parallel.get_world_size() == 1 else parallel.tton(scores)
