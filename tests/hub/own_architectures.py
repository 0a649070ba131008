"""Two families of transformers, added from outside the package as a user would add them.

The folders in own/ were written by transformers 5.27.1:
python benchmarks/peers/hub_transformers.py own tests/hub/own
"""

from dataclasses import replace

from libai import hub, layers, models
from libai.hub.architectures.llama import LLAMA, decoder_links


class OwnLM(models.CausalLM):
    def __init__(self, cfg):
        embedding = layers.VocabEmbedding(cfg.vocab_size, cfg.hidden_size)
        norm = layers.RMSLayerNorm(cfg.hidden_size, cfg.rms_norm_eps, layer_idx=-1)
        decoder = models.Decoder(embedding, lambda i: self.make_layer(cfg, i), cfg.hidden_layers, norm)
        decoder.settings = dict(cfg)
        super().__init__(decoder, tie_word_embeddings=cfg.tie_word_embeddings)


def branches(cfg, i, query_norm, key_norm):
    attention = layers.SelfAttention(
        cfg.hidden_size,
        cfg.num_attention_heads,
        num_key_value_heads=cfg.num_key_value_heads,
        head_size=cfg.head_size,
        query_norm=query_norm,
        key_norm=key_norm,
        rotary=layers.Rotary(cfg.rope_theta),
        layer_idx=i,
    )
    return attention, layers.FeedForward(cfg.hidden_size, cfg.intermediate_size, layer_idx=i)


class Qwen3(OwnLM):
    """Llama with a norm on each head of the queries and keys."""

    @staticmethod
    def make_layer(cfg, i):
        sizes = cfg.head_size, cfg.head_size, cfg.hidden_size, cfg.hidden_size
        query, key, first, second = (layers.RMSLayerNorm(size, cfg.rms_norm_eps, i) for size in sizes)
        return layers.Block(*branches(cfg, i, query, key), first, second, layer_idx=i)


class NormOfAllHeads(layers.RMSLayerNorm):
    def forward(self, x):
        return layers.split_heads(layers.RMSLayerNorm.forward(self, layers.merge_heads(x)), x.shape[2])


class Olmo2(OwnLM):
    """The norms follow their branches, and those of the queries and keys span all heads."""

    @staticmethod
    def make_layer(cfg, i):
        heads = cfg.num_attention_heads, cfg.num_key_value_heads
        query, key = (NormOfAllHeads(count * cfg.head_size, cfg.rms_norm_eps, i) for count in heads)
        first, second = (layers.RMSLayerNorm(cfg.hidden_size, cfg.rms_norm_eps, i) for _ in range(2))
        parts = branches(cfg, i, query, key)
        return layers.Block(*parts, attention_output_norm=first, mlp_output_norm=second, layer_idx=i)


def like_llama(model_type, ours, theirs, *links):
    norms = (hub.Link(f"self_attention.{x}_norm", f"self_attn.{x[0]}_norm") for x in ("query", "key"))
    links += tuple(norms)
    return replace(
        LLAMA,
        model_type=model_type,
        heads=(hub.Head(ours, (theirs,), "model", (hub.Link("lm_head", "lm_head", rows="vocab_size"),)),),
        links=lambda settings: decoder_links(settings, *links),
    )


QWEN3 = like_llama("qwen3", Qwen3, "Qwen3ForCausalLM")
OLMO2 = like_llama(
    "olmo2",
    Olmo2,
    "Olmo2ForCausalLM",
    hub.Link("attention_output_norm", "post_attention_layernorm"),
    hub.Link("mlp_output_norm", "post_feedforward_layernorm"),
)
