"""A trained model, rebuilt from its run's config.yaml and one of its checkpoints."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from libai.checkpoint import Checkpointer, manifest
from libai.checkpoint.catalog import LAST
from libai.checkpoint.store import open_store, protocol_of, redact
from libai.config import LazyConfig, try_get_key
from libai.errors import CheckpointError, ConfigError
from libai.hub.pretrained import pretrained_vocab_size, weights_to_follow
from libai.models import build_model
from libai.runtime import nn
from libai.tokenizer import build_tokenizer
from libai.tokenizer.build import fit_vocabulary

RUN_CONFIG = "config.yaml"
PathLike = str | os.PathLike


class Run(NamedTuple):
    cfg: Any
    model: nn.Module  # in evaluation mode; a classifier has the training set's `label_names`
    tokenizer: Any
    checkpoint: str


def is_run(path: PathLike) -> bool:
    """Whether `path` is a run's folder or a checkpoint, rather than a model in transformers' format."""
    return any(os.path.isfile(os.path.join(path, name)) for name in (RUN_CONFIG, LAST, manifest.MANIFEST))


def run_config(path: PathLike, config_file: PathLike | None = None) -> Any:
    """The config of a run, or of the run that holds a checkpoint."""
    if config_file is not None:
        return LazyConfig.load(config_file)
    if protocol_of(os.fspath(path)) is None and not is_run(path):
        state = f"has no {RUN_CONFIG} or {manifest.MANIFEST}" if os.path.isdir(path) else "is not a folder"
        raise CheckpointError(f"{path} {state}. Name a run's train.output_dir, or a checkpoint in it.")
    for folder in Path(path), Path(os.path.abspath(path)).parent:
        if os.path.isfile(folder / RUN_CONFIG):
            return LazyConfig.load(folder / RUN_CONFIG)
    raise ConfigError(
        f"There is no {RUN_CONFIG} in or beside {redact(os.fspath(path))} to say what the model is. Copy the "
        "run's there, or give it to `libai export` as --config."
    )


def open_run(path: PathLike, config_file: PathLike | None = None) -> Run:
    """The model of a checkpoint, or of a run's newest, on the layout in force and not on the run's own."""
    cfg, location = run_config(path, config_file), os.fspath(path)
    if "model" not in cfg:
        raise ConfigError(f"The config of {redact(location)} has no `model`.")
    tokenizer = None
    if try_get_key(cfg, "tokenization") is not None:
        tokenizer = build_tokenizer(cfg.tokenization)
        fit_vocabulary(cfg, tokenizer, pretrained_vocab_size(cfg.get("model")))
    with weights_to_follow():
        model = build_model(cfg.model)

    saving = try_get_key(cfg, "train.checkpointer") or {}
    options = saving.get("storage_options")
    if manifest.MANIFEST not in open_store(location, options).list():
        # Only a run's own folder stands for its save_dir. Any other path may be a checkpoint's, misspelt.
        folders = filter(None, (location, saving.get("save_dir") if is_run(location) else None))
        newest = (
            Checkpointer(model, folder, storage_options=options).get_checkpoint_file() for folder in folders
        )
        if not (location := next(filter(None, newest), "")):
            raise CheckpointError(f"The run {redact(os.fspath(path))} has no complete checkpoint.")
    Checkpointer(model, storage_options=options).load(location, checkpointables=[])
    saved = manifest.read(open_store(location, options))
    if saved and (names := saved.objects.get("trainer", {}).get("state", {}).get("label_names")):
        model.label_names = names
    return Run(cfg, model.eval(), tokenizer, redact(location))
