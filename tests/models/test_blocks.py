"""Blocks that are composed from parts, the decoder over them, and wrappers around linear layers."""

import numpy as np
import pytest
from omegaconf import DictConfig

from libai import layers, models, parallel
from libai.errors import ModelError
from libai.layers.adopt import adopt
from libai.parallel.mesh import LayoutSettings, build_mesh
from libai.runtime import flow, nn
from tests.layers import numpy_layers as ref
from tests.layers.numpy_layers import check, linear, placed, under
from tests.models import decoding
from tests.models.test_models import BERT, FLAN, GPT, IDS, LLAMA, assert_close, built, scores_of
from tests.tiny.gated_decoder import gated_decoder
from tests.tiny.lora import LoRA, with_lora

X = np.random.default_rng(1).normal(size=(2, 5, 8))


def test_a_block_with_every_part():
    def attention(w, x):
        query = ref.layer_norm(under(w, "query_norm"), linear(under(w, "query"), x).reshape(2, 5, 2, 3))
        key, value = np.split(linear(under(w, "key_value"), x), 2, axis=-1)
        weights = np.exp(np.einsum("bqhd,bkd->bhqk", query, np.tanh(key)) * 0.7)
        context = np.einsum("bhqk,bkd->bqhd", weights / weights.sum(-1, keepdims=True), value)
        return linear(under(w, "dense"), context.reshape(2, 5, 6))

    def expected(w, hidden_states):
        x = hidden_states
        for before, name, branch, after in (
            ("input_layernorm", "self_attention", attention, "attention_output_norm"),
            ("post_attention_layernorm", "mlp", ref.mlp, "mlp_output_norm"),
        ):
            x = x + ref.layer_norm(
                under(w, after), branch(under(w, name), ref.layer_norm(under(w, before), x))
            )
        return x

    self_attention = layers.SelfAttention(
        8,
        2,
        num_key_value_heads=1,
        head_size=3,
        bias=True,
        output_bias=False,
        query_norm=layers.LayerNorm(3),
        key_norm=nn.Tanh(),
        core=layers.DotProductAttention(causal=False, scale=0.7),
    )
    block = layers.Block(
        self_attention,
        layers.FeedForward(8, 12, activation="gelu", gated=False, bias=True),
        layers.LayerNorm(8),
        layers.LayerNorm(8),
        attention_output_norm=layers.LayerNorm(8),
        mlp_output_norm=layers.LayerNorm(8),
        layer_idx=0,
    )
    assert self_attention.dense.bias is None and self_attention.query.bias is not None
    check(block, expected, dict(hidden_states=X))
    block.dropout = layers.Dropout(1.0)
    assert_close(parallel.tton(block(placed(X))), X)


def test_a_gate_with_a_users_activation():
    def expected(w, hidden_states):
        gate, up = (linear(under(w, f"dense_h_to_{name}"), hidden_states) for name in ("gate", "4h"))
        return linear(under(w, "dense_4h_to_h"), np.tanh(gate) * up)

    check(layers.FeedForward(8, 12, activation=nn.Tanh()), expected, dict(hidden_states=X))


class Sharper(nn.Module):
    """A core that knows nothing of the cache."""

    def __init__(self):
        super().__init__()
        self.attend = layers.DotProductAttention()

    def forward(self, query, key, value, mask):
        return self.attend(3 * query, key, value, mask)


class WithoutCache(nn.Module):
    """An attention that would swallow the cache without using it."""

    def __init__(self):
        super().__init__()
        self.inner = layers.SelfAttention(8, 2, rotary=layers.Rotary())

    def forward(self, x, attention_mask=None, positions=None, **others):
        return self.inner(x, attention_mask, positions=positions)


def decoder_of(attention):
    def make_layer(i):
        return layers.Block(attention(), layers.FeedForward(8, 12), layer_idx=i)

    return models.CausalLM(models.Decoder(layers.VocabEmbedding(11, 8), make_layer, 2)).eval()


DECODERS = {
    "own attention": lambda: gated_decoder(DictConfig(dict(hidden_layers=2, width=8, heads=2, dropout=0))),
    "own core": lambda: decoder_of(
        lambda: layers.SelfAttention(8, 2, rotary=layers.Rotary(), core=Sharper())
    ),
    "no cache": lambda: decoder_of(WithoutCache),
    "the released attention": lambda: decoder_of(
        lambda: layers.MultiheadAttention(8, 2, attn_mask_type=layers.AttnMaskType.causal, rotary_base=9.0)
    ),
}


@pytest.mark.parametrize("name", DECODERS)
def test_step_by_step_gives_what_a_whole_pass_does(name):
    model = adopt(DECODERS[name]())
    whole = scores_of(model, decoding.IDS, None, decoding.MASK)
    assert_close(decoding.cached_scores(model), whole[:, [stop - 1 for _, stop in decoding.STEPS]])


def test_positions_follow_the_cache_in_attention_alone():
    attention, cache = layers.SelfAttention(8, 2, rotary=layers.Rotary(5)), layers.KeyValueCache()
    with flow.no_grad():
        attention(placed(X[:, :3]), cache=cache)
        rest, whole = attention(placed(X[:, 3:]), cache=cache), attention(placed(X))
    assert_close(parallel.tton(rest), parallel.tton(whole)[:, 3:])


def test_a_part_that_cannot_take_a_mask_or_returns_a_pair_is_named():
    model = decoder_of(nn.Tanh)
    assert scores_of(model, IDS).shape == (2, 5, 11)
    with pytest.raises(ModelError, match="given attention_mask, but the forward of Tanh has no"):
        scores_of(model, IDS, None, IDS > 1)
    with pytest.raises(ModelError, match="must return one tensor"):
        scores_of(decoder_of(lambda: layers.Linear(8, 8, skip_bias_add=True)), IDS)


def test_a_forgotten_layer_idx_is_named_when_it_matters():
    parts = nn.Tanh(), layers.FeedForward(8, 12)
    layers.Block(*parts, layer_idx=1)
    parallel.set_mesh(
        build_mesh(LayoutSettings(pipeline_parallel_size=2, pipeline_num_layers=2), world_size=2)
    )
    with pytest.raises(ModelError, match="FeedForward mlp has layer_idx=0.*Build it with layer_idx=1"):
        layers.Block(*parts, layer_idx=1)


class UpdateFirst(LoRA):
    def forward(self, x):
        return 0.5 * self.up(self.down(x)) + self.base(x)


class InPlace(LoRA):
    def forward(self, x):
        result = self.base(x)
        result += self.up(self.down(x)).to(result.dtype) * 0.5
        return result


class AwareOfPairs(LoRA):
    def forward(self, x):
        result, update = self.base(x), self.up(self.down(x)) * 0.5
        return (result[0] + update, result[1]) if isinstance(result, tuple) else result + update


@pytest.mark.parametrize("wrapper", [LoRA, UpdateFirst, InPlace, AwareOfPairs])
@pytest.mark.parametrize(
    ("kind", "cfg"),
    [
        (models.LlamaForCausalLM, dict(LLAMA, bias=True)),
        (models.GPTForPreTraining, GPT),
        (models.BertForPreTraining, BERT),
        (models.T5ForPreTraining, FLAN),
    ],
    ids=["llama", "gpt", "bert", "t5"],
)
def test_lora_computes_what_the_merged_weights_do(kind, cfg, wrapper):
    merged, model = built(kind, cfg, initializer_range=0.3), built(kind, cfg)
    for name, parameter in merged.named_parameters():
        if name.endswith("bias"):
            parameter.data = placed(np.random.default_rng(len(name)).normal(size=tuple(parameter.shape)))
    model.load_state_dict(merged.state_dict())
    model, originals = adopt(with_lora(model, wrapper)), dict(merged.named_modules())
    for name, part in model.named_modules():
        if isinstance(part, LoRA):
            originals[name].weight.data = (
                part.base.weight + 0.5 * (part.up.weight @ part.down.weight).detach()
            )
    inputs = [IDS] * (2 if kind is models.T5ForPreTraining else 1)
    assert_close(scores_of(model, *inputs), scores_of(merged, *inputs))


def test_the_linear_layers_of_llama_return_tensors():
    for part in built(models.LlamaForCausalLM, LLAMA, bias=True).modules():
        if isinstance(part, layers.Linear):
            assert isinstance(part(placed(np.ones((2, part.in_features)))), flow.Tensor)


def test_adding_a_plain_tuple_to_a_tensor_is_an_error_and_not_a_crash():
    x = flow.ones(2)
    with pytest.raises(TypeError, match="tuple"):
        x + (x, x)
