"""The models in NumPy float64, written from their papers, with each norm where the paper has it."""

import math

import numpy as np

from tests.layers import numpy_layers as ref
from tests.layers.numpy_layers import layer_norm, linear, under


def gelu_tanh(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def relu(x):
    return np.maximum(x, 0)


def silu(x):
    return x / (1 + np.exp(-x))


def rms_norm(w, x, eps=1e-5):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * w["weight"]


def mlp(w, x, activation):
    up = linear(under(w, "dense_h_to_4h"), x)
    gate = under(w, "dense_h_to_gate")
    return linear(under(w, "dense_4h_to_h"), activation(linear(gate, x)) * up if gate else activation(up))


def rotate(x, base):
    """Each pair of features is a complex number, which its position turns."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] / base ** (np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def attention(w, x, source, size, seen=True, bias=0, scale=None, base=None):
    """`seen` broadcasts to [batch, heads, queries, keys]; `size` is a head's."""

    def parts(name, y, count):
        return np.moveaxis(linear(under(w, name), y).reshape(*y.shape[:2], -1, count, size), 3, 0)

    if "query.weight" in w:
        q, k, v = *parts("query", x, 1), *parts("key_value", source, 2)
    else:
        q, k, v = parts("query_key_value", x, 3)
    if base:
        q, k = rotate(q, base), rotate(k, base)
    k, v = (np.repeat(y, q.shape[2] // y.shape[2], axis=2) for y in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * (scale or size**-0.5) + bias
    p = np.exp(scores - scores.max(-1, keepdims=True)) * seen
    context = np.einsum("bhqk,bkhd->bqhd", p / p.sum(-1, keepdims=True), v)
    return linear(under(w, "dense"), context.reshape(*x.shape[:2], -1))


def blocks(w, prefix):
    return [under(w, f"{prefix}.{i}") for i in range(len({name.split(".")[0] for name in under(w, prefix)}))]


def pre_norm_block(w, x, norm, activation, memory=None, memory_seen=True, **options):
    h = norm(under(w, "input_layernorm"), x)
    x = x + attention(under(w, "self_attention"), h, h, **options)
    h = norm(under(w, "post_attention_layernorm"), x)
    if memory is not None:
        cross = under(w, "cross_attention")
        x = x + attention(cross, h, memory, options["size"], memory_seen, scale=options["scale"])
        h = norm(under(w, "post_cross_attention_layernorm"), x)
    return x + mlp(under(w, "mlp"), h, activation)


def mean_loss(logits, labels, scored=None):
    scored = labels >= 0 if scored is None else scored
    return (ref.token_losses(logits, labels) * scored).sum() / scored.sum()


def gpt(w, ids, size, activation):
    table = w["embeddings.token_embeddings.weight"]
    x = table[ids] + w["embeddings.position_embeddings.weight"][: ids.shape[1]]
    for block in blocks(w, "transformer.layers"):
        x = pre_norm_block(block, x, layer_norm, activation, size=size, seen=np.tri(ids.shape[1]))
    return layer_norm(under(w, "transformer.layernorm_f"), x) @ table.T


def llama(w, ids, size, base):
    table = w["model.embed_tokens.weight"]
    x = table[ids]
    for block in blocks(w, "model.layers"):
        x = pre_norm_block(block, x, rms_norm, silu, size=size, seen=np.tri(ids.shape[1]), base=base)
    return rms_norm(under(w, "model.norm"), x) @ w.get("lm_head.weight", table).T


def bert(w, ids, positions, types, seen, size, post_norm):
    """The last hidden states."""
    x = w["embeddings.vocab_embeddings.weight"][ids] + w["embeddings.position_embeddings.weight"][positions]
    if types is not None:
        x = x + w["embeddings.tokentype_embeddings.weight"][types]
    layers = blocks(w, "encoders")
    norms = [*(under(block, "input_layernorm") for block in layers), under(w, "final_layernorm")]
    if not post_norm:
        for block in layers:
            x = pre_norm_block(block, x, layer_norm, ref.gelu, size=size, seen=seen)
        return layer_norm(norms[-1], x)
    x = layer_norm(norms[0], x)
    for block, last in zip(layers, norms[1:], strict=True):
        x = x + attention(under(block, "self_attention"), x, x, size, seen)
        x = layer_norm(under(block, "post_attention_layernorm"), x)
        x = layer_norm(last, x + mlp(under(block, "mlp"), x, ref.gelu))
    return x


def masked_lm(w, x, table, bias):
    return layer_norm(under(w, "layernorm"), ref.gelu(linear(under(w, "dense"), x))) @ table.T + bias


def bucket(offset, buckets, farthest, bidirectional):
    """`offset` is the key's position less the query's. In whole numbers, so that no boundary is rounded."""
    count = buckets // 2 if bidirectional else buckets
    distance, near = abs(offset) if bidirectional else max(-offset, 0), count // 2
    wide = count - near
    passed = sum(distance**wide * near**k >= farthest**k * near**wide for k in range(1, wide))
    return min(distance, near) + passed + (count if bidirectional and offset > 0 else 0)


def t5(w, encoder_ids, decoder_ids, seen, size, norm, activation, scale=None, farthest=None, output_scale=1):
    table = w["embedding.word_embeddings.weight"]

    def stack(name, ids, seen, **cross):
        x, places, bias = table[ids], range(ids.shape[1]), 0
        if farthest:
            scores = w[f"{name}.relative_bias.weight"]
            rows = [[bucket(k - q, len(scores), farthest, not cross) for k in places] for q in places]
            bias = scores[np.array(rows)].transpose(2, 0, 1)
        else:
            x = x + w["embedding.position_embeddings.weight"][: len(places)]
        for block in blocks(w, f"{name}.layers"):
            x = pre_norm_block(
                block, x, norm, activation, size=size, seen=seen, bias=bias, scale=scale, **cross
            )
        return norm(under(w, f"{name}.final_layernorm"), x)

    memory = stack("encoder", encoder_ids, seen)
    x = stack("decoder", decoder_ids, np.tri(decoder_ids.shape[1]), memory=memory, memory_seen=seen)
    return x * output_scale @ w.get("lm_head.weight", table).T + w.get("lm_head.bias", 0)


def vit(w, images, size):
    kernel = w["patch_embed.proj.weight"]
    (batch, channels, side, _), patch = images.shape, kernel.shape[-1]
    cut = images.reshape(batch, channels, side // patch, patch, side // patch, patch)
    x = (
        np.einsum("bcyixj,ecij->byxe", cut, kernel).reshape(batch, -1, len(kernel))
        + w["patch_embed.proj.bias"]
    )
    x = np.concatenate([np.repeat(w["cls_token"], batch, 0), x], 1) + w["pos_embed"]
    for block in blocks(w, "blocks"):
        x = pre_norm_block(block, x, layer_norm, ref.gelu, size=size)
    return linear(under(w, "head"), layer_norm(under(w, "norm"), x)[:, 0])
