"""T5, and T5 1.1 with its gated feed-forward layers and a head of its own."""

from collections.abc import Mapping
from typing import Any

from libai.errors import HubError
from libai.hub.mapping import WHOLE_CACHE, Architecture, Head, Link, Option, Settings, under, unsupported
from libai.hub.tensors import look_alike
from libai.models import T5ForPreTraining, T5Model

# feed_forward_proj: (activation, gated). Only the gated "gelu" is the tanh approximation.
_FEED_FORWARD = {
    "relu": ("relu", False),
    "gelu": ("gelu", False),
    "gelu_new": ("gelu_tanh", False),
    "silu": ("silu", False),
    "gated-relu": ("relu", True),
    "gated-gelu": ("gelu_tanh", True),
    "gated-silu": ("silu", True),
}


def _links(settings: Settings) -> list[Link]:
    links = [
        Link("embedding.word_embeddings", "shared", rows="vocab_size"),
        Link("lm_head", "lm_head", rows="vocab_size"),
    ]
    heads = settings["num_attention_heads"]
    depths = settings["hidden_layers"], settings["decoder_layers"] or settings["hidden_layers"]
    for stack, depth in zip(("encoder.", "decoder."), depths, strict=True):
        block = [
            Link("input_layernorm", "0.layer_norm"),
            Link("self_attention.query_key_value", tuple(f"0.SelfAttention.{x}" for x in "qkv"), heads),
            Link("self_attention.dense", "0.SelfAttention.o"),
            Link("post_attention_layernorm", "1.layer_norm"),
        ]
        if stack == "decoder.":
            block += [
                Link("cross_attention.query", "1.EncDecAttention.q"),
                Link("cross_attention.key_value", ("1.EncDecAttention.k", "1.EncDecAttention.v"), heads),
                Link("cross_attention.dense", "1.EncDecAttention.o"),
                Link("post_cross_attention_layernorm", "2.layer_norm"),
            ]
        block += under(
            "mlp.",
            f"{1 + (stack == 'decoder.')}.DenseReluDense.",
            Link("dense_h_to_gate", "wi_0"),
            Link("dense_h_to_4h", "wi_1" if settings["gated"] else "wi"),
            Link("dense_4h_to_h", "wo"),
        )
        links += under(
            stack,
            stack,
            Link("relative_bias", "block.0.layer.0.SelfAttention.relative_attention_bias"),
            Link("final_layernorm", "final_layer_norm"),
            *(link for i in range(depth) for link in under(f"layers.{i}.", f"block.{i}.layer.", *block)),
        )
    return links


def _read(config: Mapping[str, Any], stored: Mapping[str, Any], where: str) -> Settings:
    activation, gated = Option("", "feed_forward_proj", "relu", _FEED_FORWARD).read(config, {}, where)
    spelt = "gelu_new" if activation == "gelu_tanh" else activation
    for key, value in ("dense_act_fn", spelt), ("is_gated_act", gated):
        if config.get(key, value) != value:
            raise unsupported(where, key, config[key], [value])
    # transformers 5 always writes that the head is tied, and has a new key for the scaling that went with it.
    tied = config.get("tie_word_embeddings") is not False
    scaled = bool(config.get("scale_decoder_outputs", tied))
    if "lm_head.weight" in stored and "shared.weight" in stored:
        tied = tied and look_alike(stored["lm_head.weight"], stored["shared.weight"])
    return dict(
        activation=activation,
        gated=gated,
        tie_word_embeddings=tied,
        scale_output=scaled,
        max_position_embeddings=None,
    )


def _write(settings: Settings) -> dict[str, Any]:
    kind = settings["activation"], settings["gated"]
    if kind not in _FEED_FORWARD.values():
        raise HubError(f"activation={kind[0]!r} with gated={kind[1]}")
    if settings["scale_output"] != settings["tie_word_embeddings"]:
        raise HubError("a scale_output that differs from tie_word_embeddings")
    return dict(
        feed_forward_proj=next(name for name, each in _FEED_FORWARD.items() if each == kind),
        tie_word_embeddings=settings["tie_word_embeddings"],
        d_kv=settings["head_size"] or settings["hidden_size"] // settings["num_attention_heads"],
        is_encoder_decoder=True,
    )


_THEIRS = "T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"
_DROPOUTS = "hidden", "embedding", "attention_probs", "activation", "final"
T5 = Architecture(
    "t5",
    "",
    heads=(Head(T5ForPreTraining, _THEIRS, "t5_model"), Head(T5Model, _THEIRS, "")),
    options=(
        Option("vocab_size", "vocab_size", 32128),
        Option("hidden_size", "d_model", 512),
        Option("hidden_layers", "num_layers", 6),
        Option("decoder_layers", "num_decoder_layers", lambda settings: settings["hidden_layers"]),
        Option("num_attention_heads", "num_heads", 8),
        Option("head_size", "d_kv", 64),
        Option("intermediate_size", "d_ff", 2048),
        Option("relative_attention_num_buckets", "relative_attention_num_buckets", 32),
        Option("relative_attention_max_distance", "relative_attention_max_distance", 128),
        Option("layernorm_eps", "layer_norm_epsilon", 1e-6),
        *(Option(f"{place}_dropout_prob", "dropout_rate", 0.1) for place in _DROPOUTS),
    ),
    links=_links,
    fixed=dict(WHOLE_CACHE, is_decoder=(False,)),
    settings=dict(norm="rms", bias=False, scale_attention=False),
    harmless=(
        *(
            "feed_forward_proj",
            "dense_act_fn",
            "is_gated_act",
            "tie_word_embeddings",
            "scale_decoder_outputs",
        ),
        *("n_positions", "initializer_factor", "classifier_dropout"),
    ),
    copies=dict.fromkeys(
        ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"), "shared.weight"
    ),
    read=_read,
    write=_write,
    aliases=dict(
        hidden_size="d_model",
        num_attention_heads="num_heads",
        num_hidden_layers="num_layers",
        head_dim="d_kv",
    ),
)
