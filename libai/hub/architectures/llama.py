"""Llama."""

from collections.abc import Mapping
from typing import Any

from libai.hub.mapping import WHOLE_CACHE, Architecture, Head, Link, Option, Settings, under, unsupported
from libai.models import LlamaForCausalLM, LlamaModel

_THETA = Option("rope_theta", "rope_theta", 10000.0)


def decoder_links(settings: Settings, *in_each_layer: Link) -> list[Link]:
    """The tensors of a `Decoder` of `Block`s, under the names that most of transformers' decoders share.

    `in_each_layer` adds links, by their names inside a layer, or replaces those of the same name of ours.
    """
    links = [Link("embed_tokens", "embed_tokens", rows="vocab_size"), Link("norm", "norm")]
    groups = settings["num_key_value_heads"] or settings["num_attention_heads"]
    for i in range(settings["hidden_layers"]):
        links += under(
            f"layers.{i}.",
            f"layers.{i}.",
            Link("input_layernorm", "input_layernorm"),
            Link("self_attention.query", "self_attn.q_proj"),
            Link("self_attention.key_value", ("self_attn.k_proj", "self_attn.v_proj"), groups),
            Link("self_attention.dense", "self_attn.o_proj"),
            Link("post_attention_layernorm", "post_attention_layernorm"),
            Link("mlp.dense_h_to_gate", "mlp.gate_proj"),
            Link("mlp.dense_h_to_4h", "mlp.up_proj"),
            Link("mlp.dense_4h_to_h", "mlp.down_proj"),
            *in_each_layer,
        )
    return links


def _read(config: Mapping[str, Any], stored: Mapping[str, Any], where: str) -> Settings:
    if (bias := bool(config.get("attention_bias"))) != bool(config.get("mlp_bias")):
        raise unsupported(where, "mlp_bias", not bias, [f"the same value as attention_bias, {bias}"])
    for key in "rope_scaling", "rope_parameters":
        rope = config.get(key) or {}
        plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
        if not isinstance(rope, dict) or any(
            k != "rope_theta" and plain.get(k) != v for k, v in rope.items()
        ):
            raise unsupported(where, key, rope, [None, {"rope_type": "default"}])
    # transformers 5 keeps the base in rope_parameters, all of which it drops if there is a rope_scaling.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_theta": _THETA.read(rope, {}, where)} if "rope_theta" in rope else {}


LLAMA = Architecture(
    "llama",
    "model.",
    heads=(
        Head(
            LlamaForCausalLM, ("LlamaForCausalLM",), "model", (Link("lm_head", "lm_head", rows="vocab_size"),)
        ),
        Head(LlamaModel, ("LlamaModel",), "", bare=True),
    ),
    options=(
        Option("vocab_size", "vocab_size", 32000),
        Option("hidden_size", "hidden_size", 4096),
        Option("hidden_layers", "num_hidden_layers", 32),
        Option("num_attention_heads", "num_attention_heads", 32),
        Option("num_key_value_heads", "num_key_value_heads", lambda s: s["num_attention_heads"]),
        Option("head_size", "head_dim", lambda s: s["hidden_size"] // s["num_attention_heads"]),
        Option("intermediate_size", "intermediate_size", 11008),
        Option("max_position_embeddings", "max_position_embeddings", 2048),
        Option("rms_norm_eps", "rms_norm_eps", 1e-6),
        _THETA,
        Option("bias", "attention_bias", False),
        Option("bias", "mlp_bias", False),
        Option("tie_word_embeddings", "tie_word_embeddings", False),
        Option("attention_dropout_prob", "attention_dropout", 0.0),
        Option("initializer_range", "initializer_range", 0.02),
    ),
    links=decoder_links,
    fixed=dict(
        WHOLE_CACHE,
        is_causal=(True,),
        hidden_act=("silu", "swish"),
        rope_interleaved=(False,),
        partial_rotary_factor=(1,),
    ),
    harmless=("pretraining_tp", "is_llama_config", "rope_scaling", "rope_parameters"),
    copies={"lm_head.weight": "embed_tokens.weight"},
    read=_read,
)
