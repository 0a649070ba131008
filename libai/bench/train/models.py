"""A job's model and tokenizer, as sections of a config."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from libai import models
from libai.bench.train import data, values
from libai.bench.train.job import BYTES, DATASETS, MOCK, MODELS, SIZES, TRAIN_ARGS, is_token_prefix
from libai.config import LazyCall, LazyConfig, get_config
from libai.config.instantiate import resolve_target
from libai.config.text import read_text
from libai.errors import ConfigError
from libai.hub.architectures import ARCHITECTURES
from libai.tokenizer.folder import VOCABULARY_FILES


class _Family(NamedTuple):
    model_types: tuple[str, ...]  # of transformers
    tokenizer: str
    vocab_size: int


_FAMILIES = {
    "gpt": _Family(("gpt2",), "openai-community/gpt2", 50257),
    "bert": _Family(("bert", "distilbert", "megatron-bert"), "google-bert/bert-base-uncased", 30522),
    "llama": _Family(("llama",), "HuggingFaceTB/SmolLM2-135M-Instruct", 49152),
    "t5": _Family(("t5",), "google-t5/t5-small", 32128),
}
# What a size may be called in a model's config, besides its own name.
_SPELLINGS = {
    "num_layers": ("hidden_layers", "depth"),
    "hidden_size": ("embed_dim",),
    "num_attention_heads": ("num_heads",),
    "ffn_hidden_size": ("intermediate_size",),
    "max_position_embeddings": ("max_seq_length",),
}
_ONLY_IN_HUB_CONFIGS = {"model_type", "architectures", "n_layer", "num_hidden_layers", "d_model"}


def base_config(job: dict[str, Any]) -> Any:
    """The job's own config, or the shipped defaults around one of the four models."""
    if job["model"] not in MODELS:
        return LazyConfig.load(job["model"])
    cfg = get_config("common/train.py")
    cfg.model = get_config(f"common/models/{job['model']}.py").pretrain_model
    cfg.graph, cfg.optim = get_config("common/models/graph.py").graph, get_config("common/optim.py").optim
    return cfg


def size_keys(cfg: DictConfig) -> dict[str, str]:
    """The config's key for each of the sizes that its model has."""
    prefix, node = ("model.cfg", cfg.model.cfg) if "cfg" in cfg.model else ("model", cfg.model)
    names = {size: [n for n in (size, *_SPELLINGS.get(size, ())) if n in node] for size in SIZES}
    return {size: f"{prefix}.{found[0]}" for size, found in names.items() if found}


def model_settings(cfg: DictConfig, job: dict[str, Any]) -> dict[str, Any]:
    """Values by config key. The job's own sizes win over those of its `model_config`."""
    sizes, published = _read_model_config(job)
    sizes |= {key: job[key] for key in SIZES if key in job}
    keys = size_keys(cfg)
    if lacking := [size for size in sizes if size not in keys]:
        raise ConfigError(
            f"The job sets {lacking[0]}, which the model {job['model']} does not have. Remove it."
        )
    if "num_layers" in sizes and "decoder_layers" in published:
        published["decoder_layers"] = None  # as many as the encoder
    if job["model"] in MODELS and not published:
        sizes = {size: value for size, value in _implied(job, sizes).items() if size in keys} | sizes
    return {f"model.cfg.{key}": value for key, value in published.items()} | {
        keys[s]: n for s, n in sizes.items()
    }


def _implied(job: dict[str, Any], sizes: dict[str, int]) -> dict[str, int | None]:
    """Sizes that follow from the others. A vocabulary of None is the tokenizer's."""
    implied = {"vocab_size": None if _uses_tokenizer(job) else _FAMILIES[job["model"]].vocab_size}
    implied["max_position_embeddings"] = job["seq_len"]
    if width := sizes.get("hidden_size"):
        # Llama's three matrices hold about as much as the others' two.
        implied["ffn_hidden_size"] = math.ceil(width / 24) * 64 if job["model"] == "llama" else 4 * width
    if "num_attention_heads" in sizes:
        implied["num_key_value_heads"] = None
    return implied


def _read_model_config(job: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sizes in the job's own terms, or else the settings that a Hugging Face config.json stands for."""
    if (path := job.get("model_config")) is None:
        return {}, {}
    content = values.parse_json(read_text(Path(path)), path)
    if not content.keys() & _ONLY_IN_HUB_CONFIGS:
        sizes = values.section(f"model_config {path}", content, SIZES)
        return {key: TRAIN_ARGS[key](f"In {path}, {key}", value) for key, value in sizes.items()}, {}
    types = _FAMILIES[job["model"]].model_types if job["model"] in MODELS else ()
    if not types or (model_type := content.get("model_type", types[0])) not in types:
        raise ConfigError(
            f"model_config {path} has the model_type {content.get('model_type')!r}, which does not go with the "
            f"model {job['model']}. Correct one of them."
        )
    return {}, ARCHITECTURES[model_type].read_config(content, path)


def task_of(cfg: DictConfig) -> str:
    model = resolve_target(cfg.model["_target_"])
    if isinstance(model, type) and issubclass(model, models.T5ForPreTraining):
        return data.SPANS
    if isinstance(model, type) and issubclass(model, models.BertForPreTraining):
        return data.MASKED_PAIRS if cfg.model.cfg.get("add_binary_head", True) else data.MASKED
    masked = isinstance(model, type) and issubclass(model, models.RobertaForPreTraining)
    return data.MASKED if masked else data.CAUSAL


def _uses_tokenizer(job: dict[str, Any]) -> bool:
    """Text needs one, and so does hiding tokens, for the special ones."""
    real = [job[key] for key in DATASETS if job.get(key, MOCK) != MOCK]
    return "tokenizer" in job or any(
        job["model"] in ("bert", "t5") or not is_token_prefix(path) for path in real
    )


def tokenizer_name(job: dict[str, Any]) -> str | None:
    """None if the job needs no tokenizer, or takes that of its own config."""
    if "tokenizer" in job or job["model"] not in MODELS or not _uses_tokenizer(job):
        return job.get("tokenizer")
    beside = Path(job["model_config"]).parent if "model_config" in job else None
    if beside and any((beside / name).is_file() for name in VOCABULARY_FILES):
        return str(beside)
    return _FAMILIES[job["model"]].tokenizer


def tokenization(name: str, task: str) -> dict[str, Any]:
    if name != BYTES:
        return dict(tokenizer=LazyCall("libai.hub.load_tokenizer")(name_or_folder=name))
    special: dict[str, Any] = {}
    if task == data.SPANS:
        sentinels = [f"<extra_id_{number}>" for number in range(100)]
        special = dict(pad_token="<pad>", eos_token="</s>", additional_special_tokens=sentinels)
    elif task != data.CAUSAL:
        special = {f"{kind}_token": f"[{kind.upper()}]" for kind in ("pad", "cls", "sep", "mask")}
    return dict(tokenizer=LazyCall("libai.tokenizer.ByteTokenizer")(**special))
