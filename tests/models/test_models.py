"""Each model's outputs and gradients against NumPy, its cache and padding, and what it refuses."""

import re

import numpy as np
import pytest
from omegaconf import DictConfig

from libai import layers, models
from libai.config import LazyCall, LazyConfig, get_config, instantiate
from libai.config.python_files import SHIPPED
from libai.errors import ConfigError, DataError
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from tests.layers import numpy_layers as ref
from tests.layers.numpy_layers import check, linear, placed, under
from tests.models import decoding
from tests.models import numpy_models as np_models
from tests.models.numpy_models import mean_loss

SIZES = dict(hidden_layers=2, vocab_size=11, hidden_size=8, num_attention_heads=2)
GPT = dict(SIZES, ffn_hidden_size=12, max_seq_length=6, activation="gelu_tanh")
LLAMA = dict(SIZES, intermediate_size=12, rope_theta=50.0, max_position_embeddings=6)
GROUPED = dict(LLAMA, num_attention_heads=6, num_key_value_heads=2, head_size=4, tie_word_embeddings=True)
BERT = dict(SIZES, intermediate_size=12, max_position_embeddings=8, layernorm_eps=1e-5)
T5_SMALL = dict(
    BERT,
    max_position_embeddings=None,
    relative_attention_num_buckets=8,
    relative_attention_max_distance=6,
    norm="rms",
    bias=False,
    scale_attention=False,
    activation="relu",
    scale_output=True,
)
FLAN = dict(T5_SMALL, activation="gelu_tanh", gated=True, tie_word_embeddings=False, scale_output=False)
FLAN.update(head_size=3, decoder_layers=1)
VIT = dict(img_size=4, patch_size=2, in_chans=2, embed_dim=12, depth=2, mlp_ratio=1.5, num_classes=3)

IDS = np.array([[3, 4, 4, 10, 0], [7, 2, 9, 1, 1]])
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
SEEN = MASK[:, None, None]
TYPES = np.array([[0, 0, 1, 1, 1], [0, 1, 1, 0, 0]])
LABELS = np.array([[4, -100, 10, 0, 1], [-1, 3, 5, -100, -100]])
IMAGES = np.random.default_rng(2).normal(size=(2, 2, 4, 4))


def built(kind, cfg, **changes):
    return kind(DictConfig({**cfg, **changes})).eval()


def check_loss(model, reference, **inputs):
    """The sum of the model's losses, and its gradients."""

    def total(**batch):
        return sum(value for key, value in model(**batch).items() if "loss" in key)

    check(model, reference, inputs, total)


def weights_of(model):
    return {name: dist.tton(p).astype(np.float64) for name, p in model.named_parameters()}


def scores_of(model, *inputs, key="prediction_scores"):
    return dist.tton(model(*(x if x is None else placed(x) for x in inputs))[key])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


def test_gpt_2():
    def loss(w, input_ids, labels):
        return mean_loss(np_models.gpt(under(w, "GPT_model"), input_ids, 4, np_models.gelu_tanh), labels)

    check_loss(built(models.GPTForPreTraining, GPT), loss, input_ids=IDS, labels=LABELS)


@pytest.mark.parametrize("cfg", [LLAMA, GROUPED, dict(LLAMA, bias=True)], ids=["plain", "grouped", "biases"])
def test_llama(cfg):
    def loss(w, input_ids, labels):
        return mean_loss(np_models.llama(w, input_ids, 4, 50), labels)

    model = built(models.LlamaForCausalLM, cfg)
    assert ("lm_head.weight" in model.state_dict()) != bool(cfg.get("tie_word_embeddings"))
    check_loss(model, loss, input_ids=IDS, labels=LABELS)
    assert_close(scores_of(model, IDS), np_models.llama(weights_of(model), IDS, 4, 50))


@pytest.mark.parametrize("post_norm", [False, True])
def test_bert_pre_training(post_norm):
    def scores(w, types):
        x = np_models.bert(under(w, "bert"), IDS, np.arange(5), types, SEEN, 4, post_norm)
        table, bias = w["bert.embeddings.vocab_embeddings.weight"], w["cls_head.lm_logits.bias"]
        pooled = np.tanh(linear(under(w, "bert.pooler.dense"), x[:, 0]))
        tokens = np_models.masked_lm(under(w, "cls_head.predictions"), x, table, bias)
        return tokens, linear(under(w, "cls_head.seq_relationship"), pooled)

    def loss(w, tokentype_ids, ns_labels, lm_labels, loss_mask, **_):
        tokens, order = scores(w, tokentype_ids)
        return mean_loss(tokens, lm_labels, loss_mask) + mean_loss(order, ns_labels)

    model = built(models.BertForPreTraining, BERT, apply_residual_post_layernorm=post_norm)
    targets = dict(ns_labels=np.array([1, 0]), lm_labels=LABELS, loss_mask=(LABELS > 0).astype(np.int64))
    check_loss(model, loss, input_ids=IDS, attention_mask=MASK, tokentype_ids=TYPES, **targets)
    expected = scores(weights_of(model), 0)
    for key, values in zip(("prediction_scores", "seq_relationship_score"), expected, strict=True):
        assert_close(scores_of(model, IDS, MASK, key=key), values)


def test_distilbert_classifier():
    def loss(w, labels, **_):
        x = np_models.bert(under(w, "bert"), IDS, np.arange(5), None, SEEN, 4, post_norm=True)
        pooled = np_models.relu(linear(under(w, "bert.pooler.dense"), x[:, 0]))
        return mean_loss(linear(under(w, "classifier"), pooled), labels)

    distil = dict(apply_residual_post_layernorm=True, num_tokentypes=0, pooler_activation="relu")
    model = built(models.BertForClassification, BERT, num_labels=3, **distil)
    batch = dict(input_ids=IDS, attention_mask=MASK, tokentype_ids=TYPES, labels=np.array([2, 0]))
    check_loss(model, loss, **batch)
    tensors = {name: placed(x) for name, x in batch.items()}
    assert list(model(**tensors)) == ["prediction_scores", "cls_loss", "logits"]
    assert list(model.train()(**tensors)) == ["cls_loss"]


ROBERTA_IDS = np.array([[3, 4, 4, 10, 1], [1, 1, 9, 2, 7]])


def roberta(w, seen):
    positions = np.array([[2, 3, 4, 5, 1], [1, 1, 2, 3, 4]])
    return np_models.bert(under(w, "roberta"), ROBERTA_IDS, positions, 0, seen, 4, post_norm=False)


@pytest.mark.parametrize("causal", [False, True])
def test_roberta_language_models(causal):
    mask, labels = ROBERTA_IDS != 1, np.where(ROBERTA_IDS != 1, IDS, -100)
    # A padded query must see something, though nothing reads its result.
    seen = (mask[:, None, None] | np.eye(5, dtype=bool)) * (np.tri(5) if causal else 1)

    def loss(w, **_):
        table, bias = w["roberta.embeddings.vocab_embeddings.weight"], w["lm_head.lm_logits.bias"]
        return mean_loss(np_models.masked_lm(under(w, "lm_head"), roberta(w, seen), table, bias), labels)

    model = built(models.RobertaForCausalLM if causal else models.RobertaForPreTraining, BERT)
    targets = {"labels" if causal else "lm_labels": labels}
    check_loss(model, loss, input_ids=ROBERTA_IDS, attention_mask=mask, **targets)


def test_roberta_regression():
    def loss(w, labels, **_):
        pooled = np.tanh(linear(under(w, "roberta.pooler.dense"), roberta(w, True)[:, 0]))
        return ((linear(under(w, "classifier"), pooled)[:, 0] - labels) ** 2).mean()

    model = built(models.RobertaForClassification, BERT, num_labels=1)
    check_loss(model, loss, input_ids=ROBERTA_IDS, labels=np.array([0.5, 3.0]))


T5_CASES = {
    "learned positions": (BERT, (4, ref.layer_norm, ref.gelu)),
    "t5-small": (T5_SMALL, (4, np_models.rms_norm, np_models.relu, 1, 6, 8**-0.5)),
    "flan-t5": (FLAN, (3, np_models.rms_norm, np_models.gelu_tanh, 1, 6)),
}


@pytest.mark.parametrize("name", T5_CASES)
def test_t5(name):
    (cfg, arguments), targets = T5_CASES[name], IDS[::-1, :4].copy()

    def scores(w):
        return np_models.t5(under(w, "t5_model"), IDS, targets, SEEN, *arguments)

    model = built(models.T5ForPreTraining, cfg)
    batch = dict(encoder_input_ids=IDS, decoder_input_ids=targets, encoder_attn_mask=MASK)
    check_loss(
        model, lambda w, lm_labels, **_: mean_loss(scores(w), lm_labels), **batch, lm_labels=LABELS[:, :4]
    )
    masks = np.repeat(MASK[:, None], 5, 1), np.stack([np.tri(4)] * 2), np.repeat(MASK[:, None], 4, 1)
    assert_close(scores_of(model, IDS, targets, *masks), scores(weights_of(model)))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_relative_buckets_at_the_published_size(bidirectional):
    layer = layers.RelativePositionBias(32, 1, 128, bidirectional)
    layer.weight.detach().to_local().copy_(flow.arange(32.0).reshape(32, 1))
    found = dist.tton(layer(200, 400))[0, 0, 0]
    assert found.tolist() == [np_models.bucket(key - 200, 32, 128, bidirectional) for key in range(400)]
    if bidirectional:
        assert (np.flatnonzero(np.diff(found[208:])) + 9).tolist() == [12, 16, 23, 32, 46, 64, 91]


def test_vit():
    def loss(w, images, labels):
        scores = np_models.vit(w, images, 4)
        return sum(labels[:, c] @ ref.token_losses(scores, np.array([c, c])) for c in range(3)) / 2

    model, mixed = built(models.VisionTransformer, VIT), np.array([[0.3, 0.7, 0], [0, 0.1, 0.9]])
    check_loss(model, loss, images=IMAGES, labels=mixed)
    assert_close(scores_of(model, IMAGES), np_models.vit(weights_of(model), IMAGES, 4))

    own = instantiate(LazyCall(models.VisionTransformer)(cfg=dict(VIT, loss_func=LazyCall(nn.L1Loss)())))
    assert_close(scores_of(own, IMAGES, mixed, key="cls_loss"), np.abs(scores_of(own, IMAGES) - mixed).mean())


DECODERS = {
    "gpt": (models.GPTForPreTraining, GPT),
    "llama": (models.LlamaForCausalLM, GROUPED),
    "t5": (models.T5ForPreTraining, BERT),
    "flan-t5": (models.T5ForPreTraining, FLAN),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_cache_and_left_padding_change_nothing(name):
    model, ids, mask = built(*DECODERS[name], initializer_range=0.4), decoding.IDS, decoding.MASK
    padded = scores_of(model, *((ids, ids, mask, mask) if "t5" in name else (ids, None, mask)))
    alone = scores_of(model, *[ids[1:, 2:]] * (2 if "t5" in name else 1))
    assert_close(padded[1:, 2:], alone)
    assert_close(decoding.cached_scores(model), padded[:, [stop - 1 for _, stop in decoding.STEPS]])


def test_the_state_dict_of_bert():
    block = "input_layernorm self_attention.query_key_value self_attention.dense post_attention_layernorm"
    block += " mlp.dense_h_to_4h mlp.dense_4h_to_h"
    pairs = [f"bert.encoders.{i}.{name}" for i in (0, 1) for name in block.split()]
    pairs += ["bert.final_layernorm", "bert.pooler.dense", "cls_head.seq_relationship"]
    pairs += ["cls_head.predictions.dense", "cls_head.predictions.layernorm"]
    assert set(built(models.BertForPreTraining, BERT).state_dict()) == {
        *(f"{name}.{leaf}" for name in pairs for leaf in ("weight", "bias")),
        *(f"bert.embeddings.{name}_embeddings.weight" for name in ("vocab", "position", "tokentype")),
        "cls_head.lm_logits.bias",
    }


def test_a_replaced_loss_is_the_one_that_is_used():
    class Summed(nn.Module):
        def forward(self, logits, labels):
            return {"own_loss": logits.sum()}

    model = built(models.GPTForPreTraining, GPT)
    model.loss_func = Summed()
    assert_close(scores_of(model, IDS, LABELS, key="own_loss"), scores_of(model, IDS).sum())


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("common/models/**/*.py")), ids=lambda path: path.stem)
def test_every_key_of_a_shipped_config_is_read(path):
    for call in LazyConfig.load(path).values():
        if "cfg" in call and hasattr(call._target_, "from_config"):
            assert set(call.cfg) - set(call._target_.from_config(call.cfg)) <= {"add_binary_head"}


@pytest.mark.parametrize(
    "kind, cfg, message",
    [
        (models.LlamaForCausalLM, dict(GROUPED, num_key_value_heads=4), "These numbers fit: [1, 2, 3, 6]"),
        (models.LlamaForCausalLM, dict(LLAMA, head_size=3), "even head size"),
        (models.BertForClassification, BERT, "needs cfg.num_labels"),
        (models.BertForPreTraining, dict(BERT, add_pooling_layer=False), "add_pooling_layer=True"),
        (models.BertModel, dict(BERT, activation="gleu"), "Unknown activation 'gleu'"),
        (models.T5Model, dict(BERT, max_position_embeddings=None), "relative_attention_num_buckets"),
        (models.T5Model, dict(BERT, norm="batch"), '"layer" or "rms"'),
        (models.T5Model, dict(T5_SMALL, relative_attention_num_buckets=2), "at least 4 buckets"),
        (models.VisionTransformer, dict(VIT, patch_size=3), "does not divide img_size=4"),
    ],
)
def test_a_bad_config_is_named(kind, cfg, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        built(kind, cfg)


LONG = np.zeros((2, 7), np.int64)


@pytest.mark.parametrize(
    "kind, cfg, inputs, message",
    [
        (models.LlamaForCausalLM, LLAMA, [LONG], "at most 6 (max_position_embeddings)"),
        (models.RobertaModel, BERT, [LONG], "7 tokens a row, but the model takes at most 6"),
        (models.BertModel, BERT, [IDS, MASK[:, :4]], "attention_mask has shape (2, 4)"),
        (models.BertModel, BERT, [IDS[0], MASK[0]], "takes [batch, length]"),
        (models.BertModel, BERT, [IDS, MASK, TYPES + 1], "A token type is outside"),
        (models.T5Model, BERT, [IDS, IDS, np.ones((2, 5, 5))], "needs encoder_decoder_attn_mask"),
        (models.VisionTransformer, VIT, [IMAGES, np.array([0.0, 1.0])], "class numbers an integer type"),
        (models.VisionTransformer, VIT, [IMAGES, np.array([0, 3])], "A label is outside"),
    ],
)
def test_a_bad_batch_is_named(kind, cfg, inputs, message):
    with pytest.raises(DataError, match=re.escape(message)):
        built(kind, cfg)(*map(placed, inputs))


def test_automatic_parallelism_is_refused_by_name():
    cfg = get_config("common/models/graph.py")
    cfg.graph.auto_parallel.enabled = True
    with pytest.raises(ConfigError, match="graph.auto_parallel is not available.*libai plan"):
        models.build_graph(cfg, built(models.GPTForPreTraining, GPT))


def test_gpt_embeddings_take_the_length_of_the_past():
    embed = built(models.GPTModel, GPT).embeddings
    ids = placed(np.array([[1, 2, 3, 4]]))
    whole = dist.tton(embed(ids, 0))
    assert_close(dist.tton(embed(ids[:, 2:], 2)), whole[:, 2:])
    assert_close(dist.tton(embed(ids)), whole)
