"""Beams, penalties and callbacks, through `Generator.generate` and `generate_ids`."""

import functools
import itertools

import numpy as np
import pytest
from omegaconf import DictConfig

from libai.errors import ConfigError, DataError, ModelError
from libai.inference import generate_ids, stream_ids
from libai.inference.arrays import to_tensor
from libai.inference.generator import generation_logits_processor as processors
from libai.inference.generator.generation_beam_search import BeamSearchScorer
from libai.inference.generator.generation_stopping_criteria import MaxLengthCriteria, StoppingCriteriaList
from libai.inference.generator.generation_utils import Generator, LogitsProcessorList
from libai.inference.sampling import Sampling
from libai.models import GPTForPreTraining
from libai.runtime import flow, nn
from tests.inference import searching
from tests.inference.tiny_models import PROMPTS, build

load = functools.cache(searching.load)
TABLE = np.log(np.random.default_rng(0).dirichlet(np.ones(4), 4)).astype(np.float32)
# What the first release drew.
RELEASED = {
    "gpt": [[28, 22, 8, 14, 32], [14, 14, 14, 10, 9], [4, 9, 21, 11, 33]],
    "llama": [[36, 16, 8, 6], [34, 32, 33, 3, 34], [4, 9, 2, 10, 33]],
    "t5": [[31, 23, 26, 19, 32], [34, 17, 33, 9, 9], [4, 9, 9, 17, 33]],
}


class Chain(nn.Module, Generator):
    """Four tokens, each of whose log-probability depends on the last one alone. It has only a `forward`."""

    def __init__(self, **cfg):
        super().__init__()
        self.cfg = DictConfig(cfg)

    def forward(self, input_ids):
        assert not self.training and not flow.is_grad_enabled()
        return {"logits": to_tensor(TABLE[input_ids.numpy()])}


def log_probability(ids):
    return TABLE[ids[:-1], ids[1:]].sum()


@pytest.mark.parametrize("kind", searching.KINDS)
def test_every_token_is_transformers(kind):
    cases = searching.cases_of(kind)
    for case in cases if kind == cases[0]["model"] else cases[:8]:
        searching.check(kind, load(kind), case)
    searching.check(kind, load(kind), cases[0], use_cache=False)


def test_enough_beams_find_the_best_of_all_texts():
    texts = [[1, *new] for size in (1, 2, 3) for new in itertools.product(range(4), repeat=size)]
    texts = [ids for ids in texts if 0 not in ids[:-1] and (ids[-1] == 0 or len(ids) == 4)]
    for penalty in 0.0, 1.0, 3.0:
        best = sorted(texts, key=lambda ids: -log_probability(ids) / (len(ids) - 1) ** penalty)[:3]
        options = dict(num_beams=40, num_return_sequences=3, length_penalty=penalty, early_stopping="never")
        assert generate_ids(Chain(), [[1]], 3, stop_ids=[0], **options) == [ids[1:] for ids in best]


def test_beams_stay_inside_a_tree_of_allowed_texts():
    allowed = [(1, 2, 0), (1, 3, 3, 0), (1, 3, 2, 0)]

    def following(prompt_number, ids):
        prefix = tuple(ids.tolist())
        (*tokens,) = {text[len(prefix)] for text in allowed if text[: len(prefix)] == prefix}
        assert tokens and prompt_number == 0
        return tokens

    options = dict(num_beams=5, length_penalty=0, eos_token_id=0, prefix_allowed_tokens_fn=following)
    found = generate_ids(Chain(), [[1]], num_return_sequences=3, **options)
    assert [(1, *ids) for ids in found] == sorted(allowed, key=lambda ids: -log_probability(ids))
    with pytest.raises(ConfigError, match="allow only 3"):
        generate_ids(Chain(), [[1]], num_return_sequences=4, **options)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_users_processor_and_criterion_get_global_tensors(beams):
    def count_up(input_ids, scores):
        assert input_ids.is_global and scores.placement == input_ids.placement
        scores = scores - 50
        for row, ids in enumerate(input_ids.tolist()):
            scores[row, (ids[-1] + 1) % 4] = 0.0
        return scores

    options = dict(num_beams=beams, logits_processor=LogitsProcessorList([count_up]), length_penalty=0)
    at_three = [lambda input_ids, scores: input_ids[:, -1] == 3]
    found = Chain(pad_token_id=1).generate([[0], [2]], max_length=4, stopping_criteria=at_three, **options)
    assert found.is_global and found.dtype == flow.int64
    assert found.tolist() == [[0, 1, 2, 3], [2, 3, 1, 1]]
    whole_batch = StoppingCriteriaList([lambda input_ids, scores: input_ids.shape[1] == 3])
    assert generate_ids(Chain(), [[0], [2]], stopping_criteria=whole_batch, **options) == [[1, 2], [3, 0]]


def test_limits_come_from_the_call_then_the_criteria_then_the_cfg():
    length = lambda model, **options: model.generate([[1, 2]], **options).shape[1]
    assert [length(Chain()), length(Chain(max_length=5)), length(Chain(max_new_tokens=1, max_length=5))] == [
        20,
        5,
        3,
    ]
    model = Chain(max_length=5)
    assert (
        length(model, max_new_tokens=6) == 8 and length(model, stopping_criteria=[MaxLengthCriteria(7)]) == 7
    )
    assert length(model, max_time=1e-9) == length(model, max_time=1e-9, num_beams=2) == 3
    assert len(generate_ids(model, [[1]], 4, stop_ids=[None, -1])[0]) == 4
    assert Chain(bos_token_id=3).generate(max_new_tokens=0).tolist() == [[3]]


def test_sampling_is_one_engine_and_reads_the_cfg():
    options = dict(
        temperature=3.0, top_k=3, repetition_penalty=1.5, num_return_sequences=2, max_new_tokens=12
    )
    model = Chain(do_sample=True, **options)
    expected = generate_ids(model, [[1], [2]], seed=5, **options)
    assert [row[1:] for row in model.generate([[1], [2]], seed=5).tolist()] == expected
    assert len(set(map(tuple, expected))) == 4
    assert generate_ids(model, [[1]], seed=5, **{**options, "num_return_sequences": 1}) == expected[:1]

    def draw(seed):
        flow.manual_seed(seed)
        return model.generate([[1]]).tolist(), model.generate([[1]]).tolist()

    assert draw(1) == draw(1) != draw(2) and draw(1)[0] != draw(1)[1]


def test_released_draws_are_unchanged():
    options = dict(temperature=2.0, top_k=20, top_p=0.95, seed=3, stop_ids=[6], start_id=0)
    assert {name: generate_ids(build(name), PROMPTS, 5, **options) for name in RELEASED} == RELEASED


@pytest.mark.parametrize(
    "warper, options, kept",
    [
        (processors.TopKLogitsWarper(2), dict(top_k=2), [1, 3]),
        (processors.TopPLogitsWarper(0.75), dict(top_p=0.75), [0, 1, 3]),
        (processors.TopPLogitsWarper(0.1, min_tokens_to_keep=2), dict(top_k=2), [1, 3]),
        # The entropy is 1.39, and the surprises are 1.90, 0.92, 3.00, 1.20 and 2.30.
        (processors.TypicalLogitsWarper(0.2), dict(typical_p=0.2), [3]),
        (processors.TypicalLogitsWarper(0.8), dict(typical_p=0.8), [0, 1, 3]),
    ],
)
def test_warpers_and_options_keep_the_same_tokens(warper, options, kept):
    scores = np.log([[0.15, 0.4, 0.05, 0.3, 0.1]], dtype=np.float32)
    given = flow.tensor(scores)
    warped = LogitsProcessorList([warper, processors.TemperatureLogitsWarper(0.5)])(flow.tensor([[0]]), given)
    assert np.flatnonzero(np.isfinite(warped.numpy())).tolist() == kept
    assert (warped.numpy()[0, kept] == 2 * scores[0, kept]).all() and (given.numpy() == scores).all()
    rng = np.random.default_rng(0)
    assert sorted({Sampling(**options).choose(scores[0], rng) for _ in range(200)}) == kept


@pytest.mark.parametrize("kind", ["storyteller", "gpt2"])
def test_the_public_modes_are_generates(kind):
    model, ids = load(kind), to_tensor(np.array([[5, 6], [7, 8]]))
    given = dict(max_length=7, eos_token_id=14, pad_token_id=2)
    mask = lambda rows: dict(attention_mask=to_tensor(np.ones((rows, 2), bool)))
    greedy = model.generate(ids, no_repeat_ngram_size=1, **given).tolist()
    given["logits_processor"] = [processors.NoRepeatNGramLogitsProcessor(1)]
    assert model.greedy_search(ids, **given, **mask(2)).tolist() == greedy
    best_only = [processors.TopKLogitsWarper(1)]
    assert model.multinomial_sample(ids, logits_warper=best_only, **given, **mask(2)).tolist() == greedy
    assert model.multinomial_sample(ids, **given, **mask(2)).tolist() != greedy
    scorer, repeated = BeamSearchScorer(2, 3, num_beam_hyps_to_keep=2), np.repeat(ids.numpy(), 3, 0)
    beams = model.generate(ids, num_beams=3, num_return_sequences=2, **given).tolist()
    assert model.beam_search(repeated, scorer, **given, **mask(6)).tolist() == beams


def test_the_mask_is_made_from_the_pad_id_and_no_past_outlives_a_call():
    model = load("storyteller")
    alone = model.generate([[5, 6]], max_new_tokens=4, pad_token_id=30).tolist()[0]
    assert model.generate([[30, 30, 5, 6]], max_new_tokens=4, pad_token_id=30).tolist() == [[30, 30, *alone]]
    with pytest.raises(ZeroDivisionError):
        model.generate([[5, 6]], logits_processor=[lambda ids, scores: 1 / 0])
    assert model.past_key_values == [None, None]


def test_a_cache_that_cannot_be_reordered_is_recomputed(monkeypatch):
    class OwnCache(GPTForPreTraining):
        def next_scores(self, input_ids, positions, attention_mask, cache):
            scores, inner = super().next_scores(input_ids, positions, attention_mask, cache and cache[0])
            return scores, [inner]

    class DictCache(GPTForPreTraining):
        def next_scores(self, input_ids, positions, attention_mask, cache):
            return super().next_scores(input_ids, positions, attention_mask, cache or {})

    found = [
        generate_ids(build("gpt", kind), PROMPTS, 5, num_beams=3) for kind in (None, OwnCache, DictCache)
    ]
    assert found[0] == found[1] == found[2]
    monkeypatch.delattr(type(load("storyteller")), "_reorder_cache")
    searching.check("storyteller", load("storyteller"), searching.cases_of("gpt2")[0])


def test_a_key_value_cache_as_the_past_is_reordered_without_help(monkeypatch, caplog):
    monkeypatch.delattr(searching.Translator, "_reorder_cache")
    case = next(case for case in searching.cases_of("t5") if "num_beams" in case["options"])
    searching.check("translator", load("translator"), case)
    assert "cannot reorder" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        dict(num_beam_groups=2),
        dict(diversity_penalty=0.5),
        dict(force_words_ids=[[1]]),
        dict(constraints=[object()]),
        dict(output_scores=True),
        dict(penalty_alpha=0.6),
        dict(num_beams=2, do_sample=True),
        dict(num_return_sequences=2),
        dict(max_length=5, max_new_tokens=2),
        dict(max_length=1),
        dict(num_beams=0),
        dict(repetition_penalty=0),
        dict(early_stopping="yes"),
        dict(eos_token_id="</s>"),
        dict(exponential_decay_length_penalty=2),
        dict(logits_processor=len),
        dict(stopping_criteria=len),
    ],
    ids=lambda options: " ".join(options),
)
def test_what_cannot_be_honoured_is_refused_by_name(options):
    for call in Chain().generate, functools.partial(stream_ids, Chain()):
        with pytest.raises(ConfigError, match=next(iter(options))):
            call([[1]], **options)


def test_other_mistakes_are_named():
    with pytest.raises(ModelError, match="none can follow"):
        Chain().generate([[1]], no_repeat_ngram_size=1)
    with pytest.raises(ConfigError, match="must return scores"):
        Chain().generate([[1]], logits_processor=[lambda ids, scores: None])
    with pytest.raises(ConfigError, match="forced_bos_token_id has the id 4"):
        Chain().generate([[1]], forced_bos_token_id=4)
    for ids, message in (
        ([1], "batch, length"),
        ([[1], [1, 2]], "differ in length"),
        ([[37]], "vocabulary of 37"),
    ):
        with pytest.raises(DataError, match=message):
            load("storyteller").generate(ids)
