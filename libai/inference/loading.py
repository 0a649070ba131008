"""Where a pipeline's config and weights come from."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

from libai.checkpoint.store import protocol_of
from libai.config import LazyCall, LazyConfig, try_get_key
from libai.config.nodes import as_config
from libai.errors import ConfigError
from libai.hub import load_pretrained, load_tokenizer, loaders
from libai.hub.files import CONFIG, ModelFiles
from libai.hub.loaders import ModelLoaderHuggerFace, ModelLoaderLiBai
from libai.hub.pretrained import pretrained_vocab_size, recipe_in
from libai.hub.runs import StoredRun, is_run, run_config
from libai.models import build_model
from libai.runtime import nn
from libai.tokenizer.build import fit_vocabulary
from libai.tokenizer.folder import VOCABULARY_FILES

MODES = "libai", "huggingface", "random"


def is_config(source: Any) -> bool:
    """Whether a pipeline's `config_file` is a config, rather than a run or a published model."""
    return isinstance(source, Mapping) or str(source).lower().endswith((".py", ".yaml", ".yml"))


def read_config(source: Any, model_path: Any) -> tuple[Any, str | None]:
    """The config and the path of the weights, from a pipeline's `config_file` and `model_path`."""
    model_path = None if model_path is None else os.fspath(model_path)
    if isinstance(source, Mapping):
        cfg = as_config(copy.deepcopy(source))  # the pipeline writes its layout into it
    elif source is None and model_path is None:
        raise ConfigError(
            "A pipeline needs a config_file, or a model_path that is a run or a published model."
        )
    elif is_config(source):
        cfg = run_config(model_path, source) if model_path and is_run(model_path) else LazyConfig.load(source)
    else:
        source = os.fspath(source or model_path)
        cfg = run_config(source) if is_run(source) else _published_config(source)
        model_path = model_path or source
    if not isinstance(cfg.get("model"), Mapping):
        raise ConfigError("The pipeline's config has no `model`. Add `model = LazyCall(MyModel)(...)`.")
    return cfg, model_path


def _published_config(name: str) -> Any:
    cfg: dict[str, Any] = {"model": LazyCall(load_pretrained)(name_or_folder=name)}
    if any(map(ModelFiles(name).find, VOCABULARY_FILES)):
        cfg["tokenization"] = {"tokenizer": LazyCall(load_tokenizer)(name_or_folder=name)}
    return as_config(cfg)


def stored_run(cfg: Any, path: Any, mode: str) -> StoredRun | None:
    """The run or checkpoint at `path`, if it is one that this LiBai wrote and `mode` asks for its weights."""
    if mode == "libai" and path is not None and (is_run(path) or protocol_of(os.fspath(path)) is not None):
        return StoredRun(path, cfg)
    return None


def load_model(cfg: Any, call: Any, path: Any, mode: str, build_tokenizer: Callable[[Any], Any]) -> nn.Module:
    """The model of the lazy call `call`, which is part of `cfg`, with the weights that `path` and `mode` name."""
    if mode not in MODES:
        raise ConfigError(
            f"mode={mode!r} must be one of {MODES}. A subclass adds others in load_pretrain_weight."
        )
    path = None if path is None else os.fspath(path)
    if (run := stored_run(cfg, path, mode)) is not None:
        cfg.model = call
        return run.model(build_tokenizer(cfg))
    # Weights from elsewhere have the vocabulary's size in the config, unless that leaves it to the tokenizer.
    has_size = try_get_key(call, "cfg.vocab_size") is not None or mode == "huggingface"
    if not has_size and try_get_key(cfg, "tokenization") is not None:
        fit_vocabulary(cfg, build_tokenizer(cfg), pretrained_vocab_size(call))
    if mode == "random":
        recipe = recipe_in(call)  # a call of load_pretrained would bring its weights
        return build_model(call if recipe is None else LazyCall(recipe.model_class)(cfg=recipe.settings))
    if (name := call.get("name_or_folder")) and (mode == "huggingface" or path in (None, name)):
        call.name_or_folder = path or name
        return build_model(call)
    if path is None:
        raise ConfigError(
            f"mode={mode!r} needs weights. Give model_path, or model.cfg.pretrained_model_path in the config, "
            'or use mode="random".'
        )
    loader = ModelLoaderLiBai if mode == "libai" else _loader_of(path)
    model, report = loader(call, None, path, output_loading_info=True).load()
    if missing := report["missing_keys"]:  # a loader only warns, since training may be about to fill them
        raise ConfigError(
            f"{path} has no weights for {len(missing)} tensors of {type(model).__name__}, such as {missing[0]}. "
            "Check that it belongs to this model, or use a loader of your own in load_pretrain_weight."
        )
    return model


def _loader_of(path: str) -> type[ModelLoaderHuggerFace]:
    """The built-in loader of the model's architecture, which knows the name of its trunk."""
    model_type = ModelFiles(path).json(CONFIG).get("model_type")
    classes = (getattr(loaders, name) for name in loaders.__all__)
    fitting = (each for each in classes if model_type and getattr(each, "model_type", None) == model_type)
    return next(fitting, ModelLoaderHuggerFace)
