"""GPT-2, whose linear layers transformers stores as [in, out]."""

from libai.hub.mapping import ACTIVATIONS, WHOLE_CACHE, Architecture, Head, Link, Option, Settings, under
from libai.models import GPTForPreTraining, GPTModel


def _links(settings: Settings) -> list[Link]:
    links = [
        Link("embeddings.token_embeddings", "wte", rows="vocab_size"),
        Link("embeddings.position_embeddings", "wpe", rows="max_seq_length"),
        Link("transformer.layernorm_f", "ln_f"),
    ]
    heads = settings["num_attention_heads"]
    for i in range(settings["hidden_layers"]):
        links += under(
            f"transformer.layers.{i}.",
            f"h.{i}.",
            Link("input_layernorm", "ln_1"),
            Link("self_attention.query_key_value", ("attn.c_attn",) * 3, heads, transposed=True),
            Link("self_attention.dense", "attn.c_proj", transposed=True),
            Link("post_attention_layernorm", "ln_2"),
            Link("mlp.dense_h_to_4h", "mlp.c_fc", transposed=True),
            Link("mlp.dense_4h_to_h", "mlp.c_proj", transposed=True),
        )
    return links


_THEIRS = "GPT2LMHeadModel", "GPT2Model"
GPT2 = Architecture(
    "gpt2",
    "transformer.",
    heads=(Head(GPTForPreTraining, _THEIRS, "GPT_model"), Head(GPTModel, _THEIRS, "")),
    options=(
        Option("vocab_size", "vocab_size", 50257),
        Option("hidden_size", "n_embd", 768),
        Option("hidden_layers", "n_layer", 12),
        Option("num_attention_heads", "n_head", 12),
        Option("ffn_hidden_size", "n_inner", lambda settings: 4 * settings["hidden_size"]),
        Option("max_seq_length", "n_positions", 1024),
        Option("activation", "activation_function", "gelu_new", ACTIVATIONS),
        Option("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
        Option("embedding_dropout_prob", "embd_pdrop", 0.1),
        Option("attention_dropout_prob", "attn_pdrop", 0.1),
        Option("output_dropout_prob", "resid_pdrop", 0.1),
        Option("initializer_range", "initializer_range", 0.02),
    ),
    links=_links,
    fixed=dict(
        WHOLE_CACHE,
        is_causal=(True,),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        tie_word_embeddings=(True,),
    ),
    settings=dict(apply_residual_post_layernorm=False),
    harmless=("n_ctx", "summary_*", "reorder_and_upcast_attn"),
    copies={"lm_head.weight": "wte.weight"},
    zero_biases=True,
    aliases=dict(
        hidden_size="n_embd",
        max_position_embeddings="n_positions",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
    ),
)
