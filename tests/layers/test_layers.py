import numpy as np
import pytest

from libai import layers
from libai.errors import ConfigError, DataError, TrainingError
from libai.layers import WeightGradStore
from libai.layers.initializers import Normal, _normal_bands
from libai.layers.update import Update, steps_of
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from tests.layers import numpy_layers as ref
from tests.layers.numpy_layers import check, placed

RNG = np.random.default_rng(1)
X, MEMORY = RNG.normal(size=(2, 5, 12)), RNG.normal(size=(2, 3, 12))
MASK = (RNG.random((2, 1, 5, 5)) < 0.6) | np.eye(5, dtype=bool)
IDS = np.array([[0, 6, 2, 2, 5], [1, 3, 6, 0, 4]])
CAUSAL = layers.AttnMaskType.causal


@pytest.mark.parametrize("parallel", ["data", "col", "row"])
def test_linear_and_conv1d(parallel):
    check(layers.Linear(12, 7, parallel=parallel), ref.linear, dict(x=X))
    check(layers.Conv1D(12, 7, parallel=parallel), lambda w, x: x @ w["weight"] + w["bias"], dict(x=X[0]))


def test_linear_can_leave_the_bias_to_its_caller():
    layer = layers.Linear(12, 7, skip_bias_add=True)
    y, bias = layer(placed(X))
    assert bias is layer.bias
    np.testing.assert_allclose(dist.tton(y), X @ dist.tton(layer.weight).T, atol=1e-5)
    with pytest.raises(KeyError, match="column"):
        layers.Linear(2, 2, parallel="column")


def test_norms():
    check(layers.LayerNorm(12), ref.layer_norm, dict(x=X))

    def rms(w, hidden_states):
        return hidden_states / np.sqrt((hidden_states**2).mean(-1, keepdims=True) + 1e-6) * w["weight"]

    check(layers.RMSLayerNorm(12), rms, dict(hidden_states=X))
    plain = layers.LayerNorm((5, 12), elementwise_affine=False)
    check(
        plain,
        lambda w, x: ref.layer_norm(dict(weight=1, bias=0), x.reshape(2, -1)).reshape(x.shape),
        dict(x=X),
    )
    assert not layers.LayerNorm(12, bias=False).bias.requires_grad


@pytest.mark.parametrize("kind", [layers.Embedding, layers.VocabEmbedding])
def test_embeddings(kind):
    check(kind(7, 4), lambda w, input_ids: w["weight"][input_ids], dict(input_ids=IDS))
    padded = kind(7, 4, padding_idx=-5)
    padded(placed(IDS)).sum().backward()
    assert not dist.tton(padded.weight)[2].any()
    assert dist.tton(padded.weight.grad)[:, 0].tolist() == [2, 1, 0, 1, 1, 1, 2]
    for bad in 7, -1:
        with pytest.raises(DataError, match="outside the vocabulary of 7"):
            padded(placed([[0, bad]]))


def test_sine_positions():
    table = dist.tton(layers.SinePositionalEmbedding(8, 6)(placed([[0, 5]])))[0]
    angles = 5 / 10000 ** (np.array([0, 2, 4]) / 6)
    np.testing.assert_allclose(
        table, [[0, 1] * 3, np.stack([np.sin(angles), np.cos(angles)], 1).ravel()], atol=1e-6
    )


def test_patches():
    def patches(w, x):
        cut = x.reshape(2, 3, 2, 2, 3, 2)
        return np.einsum("bcyixj,ecij->byxe", cut, w["proj.weight"]).reshape(2, 6, 5) + w["proj.bias"]

    layer = layers.PatchEmbedding((4, 6), 2, 3, 5)
    assert (layer.num_patches, layer.grid_size) == (6, (2, 3))
    check(layer, patches, dict(x=RNG.normal(size=(2, 3, 4, 6))))
    with pytest.raises(DataError, match=r"\(3, 4, 6\)"):
        layer(placed(np.zeros((1, 3, 8, 8))))


def test_head_and_loss():
    def head(w, input, word_embeddings):
        return input @ word_embeddings.T + w["bias"]

    check(layers.LMLogits(7, bias=True), head, dict(input=X, word_embeddings=RNG.normal(size=(7, 12))))
    inputs = dict(logits=X, target=np.where(IDS == 2, -100, IDS))
    check(
        layers.ParallelCrossEntropyLoss(),
        lambda w, logits, target: ref.token_losses(logits, target).ravel(),
        inputs,
    )
    with pytest.raises(DataError, match="A label is outside the vocabulary of 12"):
        layers.ParallelCrossEntropyLoss()(placed(X), placed(IDS + 6))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": ref.gelu,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    None: lambda x: x,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    module = layers.build_activation(name)
    check(module, lambda w, x: ACTIVATIONS[name](x), dict(x=X), lambda x: module(x))


def test_mlp():
    check(layers.MLP(12, 20), lambda w, hidden_states: ref.mlp(w, hidden_states), dict(hidden_states=X))


@pytest.mark.parametrize("mask_type", layers.AttnMaskType)
@pytest.mark.parametrize("mask", [{}, {"attention_mask": MASK}])
def test_self_attention_whatever_the_flags(mask_type, mask):
    def expected(w, hidden_states, attention_mask=None):
        return ref.attention(w, hidden_states, 3, mask=attention_mask, causal=mask_type == CAUSAL)

    layer = layers.MultiheadAttention(
        12, 3, attn_mask_type=mask_type, apply_query_key_layer_scaling=True, layer_idx=2
    )
    check(layer, expected, dict(hidden_states=X, **mask))


@pytest.mark.parametrize("post", [False, True])
def test_decoder_block(post):
    def expected(w, hidden_states, attention_mask, encoder_states):
        return ref.block(w, hidden_states, 3, encoder_states, attention_mask, post=post)

    layer = layers.TransformerLayer(12, 20, 3, is_decoder=True, apply_residual_post_layernorm=post)
    check(layer, expected, dict(hidden_states=X, attention_mask=MASK, encoder_states=MEMORY))


def test_the_cache_gives_what_a_whole_pass_does():
    layer = layers.TransformerLayer(12, 20, 3, is_decoder=True, attn_mask_type=CAUSAL)
    whole = dist.tton(layer(placed(X), encoder_states=placed(MEMORY)))
    _, cache = layer(placed(X[:, :3]), encoder_states=placed(MEMORY), use_cache=True)
    assert [tuple(part.shape) for part in cache] == [(2, 3, 3, 4)] * 4
    rest, cache = layer(placed(X[:, 3:]), past_key_value=cache, use_cache=True)
    assert [part.shape[2] for part in cache] == [5, 5, 3, 3]
    np.testing.assert_allclose(dist.tton(rest), whole[:, 3:], atol=1e-5)


def test_rotary_positions_go_on_from_the_cache():
    layer = layers.MultiheadAttention(12, 3, attn_mask_type=CAUSAL, num_key_value_heads=1, rotary_base=10.0)
    _, cache = layer(placed(X[:, :3]), use_cache=True)
    assert [tuple(part.shape) for part in cache] == [(2, 1, 3, 4)] * 2
    rest = layer(placed(X[:, 3:]), past_key_value=cache)
    np.testing.assert_allclose(dist.tton(rest), dist.tton(layer(placed(X)))[:, 3:], atol=1e-5)


def test_a_block_runs_the_parts_that_a_user_puts_in_it():
    class Doubling(nn.Module):
        def forward(self, hidden_states, attention_mask=None, past_key_value=None, use_cache=False):
            return 2 * hidden_states

    class Block(layers.TransformerLayer):
        def build_attention(self, is_cross_attention=False):
            return Doubling()

    def expected(w, hidden_states):
        x = hidden_states + 2 * ref.layer_norm(ref.under(w, "input_layernorm"), hidden_states)
        h = ref.layer_norm(ref.under(w, "post_attention_layernorm"), x)
        h = np.tanh(ref.linear(ref.under(w, "mlp.dense_h_to_4h"), h))
        return x + ref.linear(ref.under(w, "mlp.dense_4h_to_h"), h)

    block = Block(12, 20, 3)
    block.mlp.activation_func = nn.Tanh()
    check(block, expected, dict(hidden_states=X))


def test_heads_must_divide():
    with pytest.raises(ConfigError, match=r"hidden_size=12 .* 5 attention heads.*\[1, 2, 3, 4, 6, 12\]"):
        layers.MultiheadAttention(12, 5)


def test_drop_path_drops_whole_samples():
    rows = dist.tton(layers.DropPath(0.25)(placed(np.ones((2000, 2, 3))))).reshape(2000, -1)
    assert (rows == rows[:, :1]).all()
    np.testing.assert_allclose(np.unique(rows), [0, 4 / 3])
    assert abs((rows == 0).mean() - 0.25) < 0.04
    assert (dist.tton(layers.DropPath(0.25).eval()(placed(np.ones((9, 2))))) == 1).all()


def test_dropout_masks_follow_sample_and_call():
    def masks(first_sample, rows):
        x = placed(np.ones((rows, 64)))
        with steps_of(Update([{"x": x}], 7, first_sample))[0].activate():
            return [dist.tton(layers.Dropout(0.5)(x)) for _ in range(2)]

    (first, second), (later, _) = masks(0, 4), masks(2, 2)
    assert (first[2:] == later).all()
    assert (first != second).any() and (first[0] != first[1]).any()


@pytest.mark.parametrize("by", ["labels", "mask"])
def test_token_mean_is_over_the_whole_update(by):
    losses, scored = RNG.random((2, 20)), np.arange(20) < np.array([[2], [20]])
    field = scored.astype(np.float64) if by == "mask" else np.where(scored, 1, -100)
    shares = []
    for row, micro in enumerate(steps_of(Update([{"y": placed(field[i : i + 1])} for i in range(2)]))):
        with micro.activate():
            shares.append(
                dist.tton(layers.token_mean(placed(losses[row]), **{by: micro.fields["y"] if row else "y"}))
            )
    assert np.mean(shares) == pytest.approx(losses[scored].mean())
    assert dist.tton(layers.token_mean(placed(losses), placed(np.full((2, 20), -100)))) == 0


def test_a_shard_is_drawn_as_its_part_of_the_whole():
    def draw(rows, columns):
        return np.vstack([band for _, band in _normal_bands(5, 1100, rows, columns)])

    whole = draw(slice(0, 300), slice(0, 1100))
    assert (draw(slice(100, 290), slice(500, 1030)) == whole[100:290, 500:1030]).all()
    assert abs(whole.std() - 1) < 0.01 and len(np.unique(whole[::128, ::512])) == 9


def test_initialisers_have_their_stated_spread():
    assert dist.tton(layers.Linear(300, 200).weight).std() == pytest.approx((2 / 500) ** 0.5, rel=0.02)
    weight = dist.tton(layers.Linear(300, 200, init_method=Normal(0.5, 3.0)).weight)
    assert (weight.mean(), weight.std()) == pytest.approx((3, 0.5), rel=0.02)
    assert (dist.tton(layers.Linear(3, 2, init_method=flow.nn.init.ones_).weight) == 1).all()


def test_split_backward_postpones_the_weight_gradient_only():
    layer, x = layers.SplitBWLinear(12, 7), placed(X).requires_grad_()
    optimizer = flow.optim.SGD(layer.parameters(), lr=0.1)
    with WeightGradStore.deferring():
        layer(x).sum().backward()
    WeightGradStore.flush()
    np.testing.assert_allclose(dist.tton(x.grad)[0, 0], dist.tton(layer.weight).sum(0), atol=1e-5)
    assert layer.weight.grad is None
    with pytest.raises(TrainingError, match="1 weight gradients still queued"):
        optimizer.step()
    WeightGradStore.pop()
    np.testing.assert_allclose(dist.tton(layer.weight.grad), np.tile(X.sum((0, 1)), (7, 1)), atol=1e-5)
    optimizer.step()
    with pytest.raises(TrainingError, match="no weight gradients"):
        WeightGradStore.pop()
    check(layers.SplitBWLinear(12, 7), ref.linear, dict(x=X))  # and outside a schedule it is ordinary


def test_any_initialiser_fills_a_whole_table_where_it_lies():
    given = []
    table = layers.Embedding(5, 3, init_method=lambda w: given.append(nn.init.constant_(w, 0.25)))
    assert (dist.tton(table.weight) == 0.25).all()
    given[0].fill_(7)
    assert (dist.tton(table.weight) == 7).all()

    def rebind(w):
        w.data = w + 2  # from zeros

    assert (dist.tton(layers.Embedding(5, 3, init_method=rebind).weight) == 2).all()
