"""`Generator`: the original LiBai's mixin, as a face on the same search as `libai.inference.generate`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from libai.errors import ConfigError, DataError
from libai.inference import options as known
from libai.inference.arrays import Rows, pad_rows, to_tensor
from libai.inference.generator import arguments, model_calls
from libai.inference.generator.generation_beam_search import BeamSearchScorer
from libai.inference.generator.generation_logits_processor import LogitsProcessorList
from libai.inference.generator.generation_stopping_criteria import MaxLengthCriteria, StoppingCriteriaList
from libai.inference.scoring import ModelScorer
from libai.inference.search import Scorer, Search, texts_of
from libai.inference.tokens import warn_of_window
from libai.models.contract import evaluation_mode
from libai.runtime import flow

__all__ = [
    "BeamSearchScorer",
    "Generator",
    "LogitsProcessorList",
    "MaxLengthCriteria",
    "StoppingCriteriaList",
]

Callbacks = Sequence[Callable[..., Any]] | None


class Generator:
    """Gives a model `generate`: `class MyModel(nn.Module, Generator)`. Every rank makes the same calls.

    The model supplies:
        cfg: `is_encoder_decoder`, and defaults for any option of `generate`.
        forward: returns a dict with `logits` [batch, length, vocabulary]. An encoder-decoder is first called with
            `encoder_input_ids` and `only_encoder=True`, and what it returns is passed on as `encoder_outputs`.
        prepare_inputs_for_generation(input_ids, past=, use_cache=, ...): the keywords of `forward` for a step.
            `past` is the last step's output `past_key_values` or `mems`, or else the attribute `past_key_values`.
        _reorder_cache(beam_idx): for beam search, the past with its rows in that order.

    A subclass of LiBai's own GPT, Llama or T5 needs none of these.
    """

    def generate(
        self,
        inputs: Any = None,
        max_length: int | None = None,
        min_length: int | None = None,
        do_sample: bool | None = None,
        early_stopping: bool | str | None = None,
        num_beams: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        typical_p: float | None = None,
        repetition_penalty: float | None = None,
        force_words_ids: Any = None,
        bos_token_id: int | None = None,
        pad_token_id: int | None = None,
        eos_token_id: Any = None,
        length_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        encoder_no_repeat_ngram_size: int | None = None,
        num_return_sequences: int | None = None,
        max_time: float | None = None,
        max_new_tokens: int | None = None,
        decoder_start_token_id: int | None = None,
        use_cache: bool | None = None,
        num_beam_groups: int | None = None,
        diversity_penalty: float | None = None,
        prefix_allowed_tokens_fn: Callable[..., Any] | None = None,
        logits_processor: Callbacks = None,
        renormalize_logits: bool | None = None,
        stopping_criteria: Callbacks = None,
        constraints: Any = None,
        output_scores: bool | None = None,
        forced_bos_token_id: int | None = None,
        forced_eos_token_id: Any = None,
        remove_invalid_values: bool | None = None,
        exponential_decay_length_penalty: Sequence[float] | None = None,
        *,
        min_new_tokens: int | None = None,
        seed: int | None = None,
        **model_kwargs: Any,
    ) -> flow.Tensor:
        """Continue `inputs`, ids [batch, length]. The options mean what they do in transformers.

        Returns global int64 ids [batch * num_return_sequences, length]. They begin with the prompt, or for an
        encoder-decoder with `decoder_start_token_id`, and a row that ends early is filled with the pad id.
        An option that is None is read from `self.cfg`. Without `seed`, sampling follows `flow.manual_seed`.
        """
        given = {name: x for name, x in locals().items() if name in (*known.NAMES, *known.NOT_BUILT)}
        options, encodes = arguments.options_of(self, given), arguments.has_encoder(self)
        ids = arguments.prompt_ids(inputs, model_kwargs, encodes, options)
        arguments.refuse_unknown(self, model_kwargs)
        mask_name = "encoder_attn_mask" if encodes else "attention_mask"
        mask = arguments.prompt_mask(model_kwargs.get(mask_name), mask_name, ids, options)
        if encodes:
            prompts = arguments.decoder_prompts(
                model_kwargs.pop("decoder_input_ids", None), len(ids), options
            )
            search = Search(options, prompts.tolist(), sources=ids.tolist())
        else:
            prompts = ids
            padding = mask.argmax(1).tolist() if mask.ndim == 2 else None
            search = Search(options, prompts.tolist(), padding=padding)

        with evaluation_mode(self), model_calls.leaving_no_state(self):
            model_calls.forget_past(self)
            if arguments.scores_by_itself(self):
                return _run(search, _own_scorer(self, search, ids, mask, prompts), prompts)
            keywords = {name: arguments.as_global(value) for name, value in model_kwargs.items()}
            takes = arguments.inputs_of(self)
            for name in {mask_name, *["encoder_decoder_attn_mask"] * encodes} & takes:
                if keywords.get(name) is None:
                    keywords[name] = to_tensor(mask)
            if encodes and keywords.get("encoder_outputs") is None:
                keywords["encoder_outputs"] = _encode(self, ids, {**keywords, "use_cache": options.use_cache})
            if search.rows_per_prompt > 1:
                keywords = model_calls.repeat_rows(keywords, len(ids), search.rows_per_prompt)
                if (states := getattr(self, "encoder_states", None)) is not None:
                    self.encoder_states = model_calls.repeat_rows(states, len(ids), search.rows_per_prompt)
            return _run(
                search, model_calls.PreparedScorer(self, keywords, encodes, options.use_cache), prompts
            )

    def prepare_inputs_for_generation(self, input_ids: flow.Tensor, **kwargs: Any) -> dict[str, Any]:
        """The keywords of `forward` for one step. By default there is no cache, and it gets all ids so far."""
        takes = arguments.inputs_of(self) - {"past", "use_cache"}
        name = "decoder_input_ids" if arguments.has_encoder(self) else "input_ids"
        return {name: input_ids, **{key: value for key, value in kwargs.items() if key in takes}}

    def _update_model_kwargs_for_generation(
        self, outputs: Mapping[str, Any], model_kwargs: dict[str, Any], is_encoder_decoder: bool = False
    ) -> dict[str, Any]:
        """The keywords of `prepare_inputs_for_generation` for the next step: the new past, and longer masks."""
        kept = getattr(self, "past_key_values", None)
        pasts = (
            outputs.get("past_key_values"),
            outputs.get("mems"),
            kept if kept and kept[-1] is not None else None,
        )
        model_kwargs["past"] = next((past for past in pasts if past is not None), None)
        for name in "token_type_ids", "decoder_attn_mask" if is_encoder_decoder else "attention_mask":
            if model_kwargs.get(name) is not None and model_kwargs[name].ndim == 2:
                model_kwargs[name] = model_calls.with_one_more(model_kwargs[name], name == "token_type_ids")
        return model_kwargs

    def greedy_search(
        self,
        input_ids: Any,
        logits_processor: Callbacks = None,
        stopping_criteria: Callbacks = None,
        max_length: int | None = None,
        pad_token_id: int | None = None,
        eos_token_id: Any = None,
        is_encoder_decoder: bool | None = None,
        output_scores: bool | None = None,
        **model_kwargs: Any,
    ) -> flow.Tensor:
        """Take the best token at each step, with no processors or masks but those that are passed.

        For an encoder-decoder, `input_ids` are the decoder's, and `encoder_outputs` is among the keywords.
        """
        return _run_mode(**locals())

    def multinomial_sample(
        self,
        input_ids: Any,
        logits_processor: Callbacks = None,
        stopping_criteria: Callbacks = None,
        logits_warper: Callbacks = None,
        max_length: int | None = None,
        pad_token_id: int | None = None,
        eos_token_id: Any = None,
        is_encoder_decoder: bool | None = None,
        output_scores: bool | None = None,
        **model_kwargs: Any,
    ) -> flow.Tensor:
        """Like `greedy_search`, but each token is drawn from the scores after `logits_warper`."""
        logits_processor = [*(logits_processor or ()), *(logits_warper or ())]
        del logits_warper
        return _run_mode(**locals(), do_sample=True)

    def beam_search(
        self,
        input_ids: Any,
        beam_scorer: BeamSearchScorer,
        logits_processor: Callbacks = None,
        stopping_criteria: Callbacks = None,
        max_length: int | None = None,
        pad_token_id: int | None = None,
        eos_token_id: Any = None,
        is_encoder_decoder: bool | None = None,
        output_scores: bool | None = None,
        **model_kwargs: Any,
    ) -> flow.Tensor:
        """Like `greedy_search`. `input_ids` and the keywords have each prompt's row once for each of its beams."""
        return _run_mode(**locals())


def _encode(model: Any, ids: np.ndarray, keywords: Mapping[str, Any]) -> Any:
    fields = {**model_calls.keywords_for(type(model).forward, keywords), "encoder_input_ids": to_tensor(ids)}
    with ModelScorer(model).checking_ids(fields):
        return model(**fields, only_encoder=True)


def _own_scorer(model: Any, search: Search, ids: np.ndarray, mask: np.ndarray, prompts: np.ndarray) -> Scorer:
    if mask.ndim != 2 or not mask.any(1).all():
        raise DataError("The attention mask must be [batch, length], and leave a token in every row.")
    kept: np.ndarray = mask
    sources: Rows | None = None
    if arguments.has_encoder(model):
        kept = np.ones(prompts.shape, bool)
        sources = search.for_each_row([row[seen].tolist() for row, seen in zip(ids, mask, strict=True)])
    kept = kept.repeat(search.rows_per_prompt, 0)
    warn_of_window(getattr(model, "max_positions", None), search.limits + kept.sum(1))
    return model_calls.UnpaddedScorer(model, kept, sources, search.options.use_cache)


def _run(search: Search, scorer: Scorer, prompts: np.ndarray) -> flow.Tensor:
    starts = prompts.repeat(search.options.num_return_sequences, 0).tolist()
    texts = texts_of(list(search.steps(scorer)), len(starts))
    rows = [start + text for start, text in zip(starts, texts, strict=True)]
    return to_tensor(pad_rows(rows, left=False, filler=search.options.filler_id)[0])


def _run_mode(
    self: Any,
    input_ids: Any,
    is_encoder_decoder: bool | None,
    model_kwargs: dict[str, Any],
    beam_scorer: BeamSearchScorer | None = None,
    **given: Any,
) -> flow.Tensor:
    """The three public modes, which differ only in their options."""
    ids, given["use_cache"] = arguments.id_rows("input_ids", input_ids), model_kwargs.pop("use_cache", None)
    if beam_scorer is not None:
        if len(ids) != beam_scorer.batch_size * beam_scorer.num_beams:
            raise DataError(
                f"input_ids has {len(ids)} rows, but needs one for each of the {beam_scorer.num_beams} beams of "
                f"each of the batch_size={beam_scorer.batch_size} prompts."
            )
        given.update(
            num_beams=beam_scorer.num_beams,
            length_penalty=beam_scorer.length_penalty,
            early_stopping=beam_scorer.do_early_stopping,
            num_return_sequences=beam_scorer.num_beam_hyps_to_keep,
            num_beam_groups=beam_scorer.num_beam_groups,
        )
    options = arguments.options_of(
        self, given, ("max_length", "max_new_tokens", "pad_token_id", "eos_token_id", "use_cache")
    )
    arguments.refuse_unknown(self, model_kwargs)
    prompts, encodes = ids[:: options.num_beams], is_encoder_decoder or arguments.has_encoder(self)
    search = Search(options, prompts.tolist())
    if arguments.scores_by_itself(self):
        if encodes:
            raise ConfigError(f"{type(self).__name__} takes no encoder_outputs. Call its generate instead.")
        mask = model_kwargs.get("attention_mask")
        mask = (
            np.ones(ids.shape, bool)
            if mask is None
            else arguments.prompt_mask(mask, "attention_mask", ids, options)
        )
        return _run(search, _own_scorer(self, search, prompts, mask[:: options.num_beams], prompts), prompts)
    keywords = {name: arguments.as_global(value) for name, value in model_kwargs.items()}
    with model_calls.leaving_no_state(self):
        return _run(search, model_calls.PreparedScorer(self, keywords, encodes, options.use_cache), prompts)
