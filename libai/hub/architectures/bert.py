"""BERT and its relatives: DistilBERT, RoBERTa, and the pre-norm BERT of Megatron."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from libai import models
from libai.hub.mapping import ACTIVATIONS, WHOLE_CACHE, Architecture, Head, Link, Option, Settings, under

_CLASSIFIER = "classifier", "num_labels"
_QKV = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
_LINEARS = "attention.output.dense", "intermediate.dense", "output.dense"


def _encoder(
    settings: Settings, layers: str, qkv: tuple[str, ...], linears: tuple[str, ...], norms: list[str]
) -> list[Link]:
    """`norms` are theirs in the order of use. A post-norm layer's last is our next layer's first."""
    links = [
        Link("embeddings.vocab_embeddings", "embeddings.word_embeddings", rows="vocab_size"),
        Link(
            "embeddings.position_embeddings", "embeddings.position_embeddings", rows="max_position_embeddings"
        ),
        Link("embeddings.tokentype_embeddings", "embeddings.token_type_embeddings"),
        Link("final_layernorm", norms[-1]),
    ]
    for i in range(settings["hidden_layers"]):
        links += under(
            f"encoders.{i}.",
            f"{layers}.{i}.",
            Link("self_attention.query_key_value", qkv, settings["num_attention_heads"]),
            Link("self_attention.dense", linears[0]),
            Link("mlp.dense_h_to_4h", linears[1]),
            Link("mlp.dense_4h_to_h", linears[2]),
        )
        links.append(Link(f"encoders.{i}.input_layernorm", norms[2 * i]))
        links.append(Link(f"encoders.{i}.post_attention_layernorm", norms[2 * i + 1]))
    return links


def _each_layer(settings: Settings, layers: str, *names: str) -> list[str]:
    return [f"{layers}.{i}.{name}" for i in range(settings["hidden_layers"]) for name in names]


def _pooler(family: str) -> Link:
    return Link(
        "pooler.dense",
        "pooler.dense",
        only_in=(f"{family}ForPreTraining", f"{family}ForSequenceClassification"),
    )


def _bert_links(settings: Settings) -> list[Link]:
    norms = _each_layer(settings, "encoder.layer", "attention.output.LayerNorm", "output.LayerNorm")
    links = _encoder(settings, "encoder.layer", _QKV, _LINEARS, ["embeddings.LayerNorm", *norms])
    return [*links, _pooler("Bert")]


def _megatron_links(settings: Settings) -> list[Link]:
    norms = _each_layer(settings, "encoder.layer", "attention.ln", "ln")
    return [
        *_encoder(settings, "encoder.layer", _QKV, _LINEARS, [*norms, "encoder.ln"]),
        _pooler("MegatronBert"),
    ]


def _distilbert_links(settings: Settings) -> list[Link]:
    norms = _each_layer(settings, "transformer.layer", "sa_layer_norm", "output_layer_norm")
    qkv, linears = tuple(f"attention.{x}_lin" for x in "qkv"), ("attention.out_lin", "ffn.lin1", "ffn.lin2")
    return _encoder(settings, "transformer.layer", qkv, linears, ["embeddings.LayerNorm", *norms])


def _bert_heads(family: str) -> tuple[Head, ...]:
    pretraining = (
        Link("cls_head.predictions.dense", "cls.predictions.transform.dense"),
        Link("cls_head.predictions.layernorm", "cls.predictions.transform.LayerNorm"),
        Link("cls_head.lm_logits", "cls.predictions", rows="vocab_size"),
        Link("cls_head.seq_relationship", "cls.seq_relationship", only_in=(f"{family}ForPreTraining",)),
    )
    return (
        Head(
            models.BertForPreTraining,
            (f"{family}ForMaskedLM", f"{family}ForPreTraining"),
            "bert",
            pretraining,
        ),
        Head(
            models.BertForClassification,
            (f"{family}ForSequenceClassification",),
            "bert",
            (Link("classifier", "classifier"),),
            dict(add_pooling_layer=True),
            classifier=_CLASSIFIER,
        ),
        Head(models.BertModel, (f"{family}Model",), "", bare=True),
    )


def _optional_parts(config: Mapping[str, Any], stored: Mapping[str, Any], where: str) -> Settings:
    """Many files that call themselves a masked language model have the pooler and the sentence head too."""
    both = any(name.endswith("ForPreTraining") for name in config.get("architectures") or ())
    both = both or "cls.seq_relationship.weight" in stored
    return dict(add_pooling_layer=both or "pooler.dense.weight" in stored, add_binary_head=both)


def _options(vocabulary: int, width: int, layers: int, heads: int) -> tuple[Option, ...]:
    return (
        Option("vocab_size", "vocab_size", vocabulary),
        Option("hidden_size", "hidden_size", width),
        Option("hidden_layers", "num_hidden_layers", layers),
        Option("num_attention_heads", "num_attention_heads", heads),
        Option("intermediate_size", "intermediate_size", 4 * width),
        Option("max_position_embeddings", "max_position_embeddings", 512),
        Option("num_tokentypes", "type_vocab_size", 2),
        Option("activation", "hidden_act", "gelu", ACTIVATIONS),
        Option("layernorm_eps", "layer_norm_eps", 1e-12),
        Option("hidden_dropout_prob", "hidden_dropout_prob", 0.1),
        Option("attention_probs_dropout_prob", "attention_probs_dropout_prob", 0.1),
        Option("classifier_dropout", "classifier_dropout", None),
        Option("initializer_range", "initializer_range", 0.02),
    )


_FIXED = dict(position_embedding_type=("absolute",), is_decoder=(False,), tie_word_embeddings=(True,))
BERT = Architecture(
    "bert",
    "bert.",
    heads=_bert_heads("Bert"),
    options=_options(30522, 768, 12, 12),
    links=_bert_links,
    fixed=dict(_FIXED, is_causal=(False,)),
    settings=dict(apply_residual_post_layernorm=True, pooler_activation="tanh"),
    harmless=("directionality", "pooler_*"),
    copies={
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    read=_optional_parts,
)

MEGATRON_BERT = replace(
    BERT,
    model_type="megatron-bert",
    heads=_bert_heads("MegatronBert"),
    options=_options(29056, 1024, 24, 16),
    links=_megatron_links,
    settings=dict(apply_residual_post_layernorm=False, pooler_activation="tanh"),
)

_ROBERTA_LM = (
    Link("lm_head.dense", "lm_head.dense"),
    Link("lm_head.layernorm", "lm_head.layer_norm"),
    Link("lm_head.lm_logits", "lm_head", rows="vocab_size"),
)
ROBERTA = replace(
    BERT,
    model_type="roberta",
    prefix="roberta.",
    heads=(
        Head(models.RobertaForPreTraining, ("RobertaForMaskedLM",), "roberta", _ROBERTA_LM),
        Head(
            models.RobertaForCausalLM,
            ("RobertaForCausalLM",),
            "roberta",
            _ROBERTA_LM,
            config={"is_decoder": True},
        ),
        Head(
            models.RobertaForClassification,
            ("RobertaForSequenceClassification",),
            "roberta",
            (Link("roberta.pooler.dense", "classifier.dense"), Link("classifier", "classifier.out_proj")),
            dict(add_pooling_layer=True),
            classifier=_CLASSIFIER,
        ),
        Head(models.RobertaModel, ("RobertaModel",), "", bare=True),
    ),
    fixed={**_FIXED, **WHOLE_CACHE},  # Whether it is causal depends on the head, so is_causal must be absent.
    options=(*_options(50265, 768, 12, 12), Option("pad_token_id", "pad_token_id", 1, least=0)),
    copies={
        "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    },
)

DISTILBERT = Architecture(
    "distilbert",
    "distilbert.",
    heads=(
        Head(
            models.BertForPreTraining,
            ("DistilBertForMaskedLM",),
            "bert",
            (
                Link("cls_head.predictions.dense", "vocab_transform"),
                Link("cls_head.predictions.layernorm", "vocab_layer_norm"),
                Link("cls_head.lm_logits", "vocab_projector", rows="vocab_size"),
            ),
            dict(add_pooling_layer=False, add_binary_head=False),
        ),
        Head(
            models.BertForClassification,
            ("DistilBertForSequenceClassification",),
            "bert",
            (Link("bert.pooler.dense", "pre_classifier"), Link("classifier", "classifier")),
            dict(add_pooling_layer=True, pooler_activation="relu"),
            classifier=_CLASSIFIER,
        ),
        Head(models.BertModel, ("DistilBertModel",), "", settings=dict(add_pooling_layer=False), bare=True),
    ),
    options=(
        Option("vocab_size", "vocab_size", 30522),
        Option("hidden_size", "dim", 768),
        Option("hidden_layers", "n_layers", 6),
        Option("num_attention_heads", "n_heads", 12),
        Option("intermediate_size", "hidden_dim", 3072),
        Option("max_position_embeddings", "max_position_embeddings", 512),
        Option("activation", "activation", "gelu", ACTIVATIONS),
        Option("hidden_dropout_prob", "dropout", 0.1),
        Option("attention_probs_dropout_prob", "attention_dropout", 0.1),
        Option("classifier_dropout", "seq_classif_dropout", 0.2),
        Option("initializer_range", "initializer_range", 0.02),
    ),
    links=_distilbert_links,
    fixed=dict(tie_word_embeddings=(True,), is_causal=(False,)),
    aliases=dict(hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers"),
    settings=dict(apply_residual_post_layernorm=True, num_tokentypes=0, layernorm_eps=1e-12),
    harmless=("qa_dropout", "sinusoidal_pos_embds", "tie_weights_"),  # the sines are in the stored table
    copies={"vocab_projector.weight": "embeddings.word_embeddings.weight"},
)
