import json
from pathlib import Path

import numpy as np
import pytest
from omegaconf import DictConfig

from libai.errors import ConfigError, DataError, ModelError
from libai.inference import generate, generate_ids, stream, stream_ids
from libai.inference.sampling import Sampling
from libai.models import BertForPreTraining, GPTForPreTraining
from libai.runtime import flow, nn
from libai.tokenizer import ByteTokenizer, T5Tokenizer
from tests.inference import on_layouts
from tests.inference.tiny_models import NAMES, PROMPTS, build, greedy_by_whole_passes
from tests.ranks import run_ranks
from tests.tokenizer.vocabularies import write_sentencepiece


@pytest.mark.parametrize("name", NAMES)
def test_a_cached_padded_batch_gives_what_whole_passes_give_row_by_row(name):
    model = build(name)
    found = generate_ids(model, PROMPTS, 7, start_id=0)  # GPT's 8 positions run out on the way
    assert model.training
    expected = [greedy_by_whole_passes(model, prompt, 7) for prompt in PROMPTS]
    assert found == expected and len({token for row in expected for token in row}) > 4
    stop = expected[0][2]
    ended = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    assert generate_ids(model, PROMPTS, 7, start_id=0, stop_ids=[stop]) == ended


def test_every_layout_draws_the_tokens_of_one_rank():
    tensor = {"tensor_parallel_size": 2}
    layouts = [{}, tensor, {**tensor, "sequence_parallel": True}, {"pipeline_parallel_size": 2}]
    run_ranks(2, Path(on_layouts.__file__), json.dumps(on_layouts.tokens()), json.dumps(layouts))


def test_a_seed_fixes_each_row_whatever_the_other_rows():
    model = build("llama")
    draw = lambda prompts, seed: generate_ids(model, prompts, 6, temperature=5.0, seed=seed)
    first, again = draw([[3], [3]], 1)
    assert first != again and [first] == draw([[3]], 1) != draw([[3]], 2)


@pytest.mark.parametrize(
    "options, weights",
    [
        ({}, [0, 1, 0, 0, 0]),
        (dict(temperature=1.0), [0.15, 0.4, 0.05, 0.3, 0.1]),
        (dict(temperature=0.5), np.square([0.15, 0.4, 0.05, 0.3, 0.1])),
        (dict(temperature=1e-320), [0, 1, 0, 0, 0]),
        (dict(top_k=2), [0, 0.4, 0, 0.3, 0]),
        (dict(top_k=9, top_p=0.75), [0.15, 0.4, 0, 0.3, 0]),
        (dict(top_p=1e-9), [0, 1, 0, 0, 0]),
        (dict(top_k=3, top_p=0.75), [0, 0.4, 0, 0.3, 0]),  # 0.7 is over three quarters of the top three
    ],
)
def test_draws_follow_the_distribution(options, weights):
    scores, rng = np.log([0.15, 0.4, 0.05, 0.3, 0.1], dtype=np.float32) + 500, np.random.default_rng(0)
    sampling, expected = Sampling(**options), np.divide(weights, np.sum(weights))
    shares = np.bincount([sampling.choose(scores, rng) for _ in range(2000)], minlength=5) / 2000
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / 2000)).all()


class Reciting(nn.Module):
    """A user's model with only a `forward`: it writes `ids`, and likes the padding of its table better."""

    def __init__(self, ids, size):
        super().__init__()
        self.ids, self.size = ids, size

    def forward(self, input_ids):
        assert not self.training and not flow.is_grad_enabled()
        scores = np.zeros((*input_ids.shape, self.size + 1), np.float32)
        scores[0, -1, [self.ids[input_ids.shape[1]], -1]] = 1, 2
        return {"prediction_scores": flow.tensor(scores)}


def test_a_stream_holds_back_half_a_character_and_ends_with_the_text():
    tokenizer = ByteTokenizer(eos_token="<e>")
    model, pieces = Reciting(tokenizer.encode("a你😀b<e>never to be seen"), len(tokenizer)), []
    for piece in stream(model, tokenizer, "a"):
        assert model.training and flow.is_grad_enabled()
        pieces.append(piece)
    assert pieces == ["你", "😀", "b"]
    assert generate(model, tokenizer, ["a", "a你😀"]) == ["你😀b", "b"]
    assert generate(model, tokenizer, "a", 5) == "你\ufffd"
    assert generate(model, tokenizer, "a你😀", 3, stop_ids=(), skip_special_tokens=False) == "b<e>n"
    assert generate(model, tokenizer, "a", 0) == "" and generate(model, tokenizer, []) == []


def test_a_stream_keeps_the_spaces_that_a_decoder_drops_at_the_start(tmp_path):
    tokenizer = T5Tokenizer(write_sentencepiece(tmp_path), extra_ids=1)
    model = Reciting(tokenizer.encode("the cats <extra_id_0> the cat</s>"), len(tokenizer))
    assert list(stream(model, tokenizer, "the")) == [" cat", "s", " the", " cat"]


def test_a_subclasss_own_forward_is_not_bypassed_by_the_cache():
    class Contrary(GPTForPreTraining):
        def forward(self, input_ids):
            return {"prediction_scores": -super().forward(input_ids)["prediction_scores"]}

    model = build("gpt", Contrary)
    assert generate_ids(model, PROMPTS[:1], 2) == [greedy_by_whole_passes(model, PROMPTS[0], 2)]


def test_mistakes_are_named():
    model = build("gpt")
    for options in [{"temperature": -1}, {"top_k": 0}, {"top_p": 1.5}, {"seed": 0.5}, {"max_new_tokens": -1}]:
        with pytest.raises(ConfigError, match=f"{next(iter(options))}="):
            stream_ids(model, [[1]], **options)
    for prompts, message in [
        ([[1], []], "Prompt 2 is"),
        ([1, 2], "list of one or more ids"),
        ([[1] * 9], "9 tokens, and the model takes 8"),
        ([[37]], "outside the vocabulary of 37"),
    ]:
        with pytest.raises(DataError, match=message):
            generate_ids(model, prompts)
    with pytest.raises(DataError, match="prompt is empty"):
        generate(model, ByteTokenizer(), "")
    with pytest.raises(ConfigError, match="start_id"):
        generate_ids(build("t5"), [[1]])
    with pytest.raises(ModelError, match="score nan"):
        Sampling().choose(np.array([1, np.nan, 2]), np.random.default_rng(0))
    sizes = dict(vocab_size=9, hidden_size=4, hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    with pytest.raises(ModelError, match="scores masked tokens"):
        generate_ids(BertForPreTraining(DictConfig(sizes)), [[1]])
