"""A trained model, rebuilt from its run's config.yaml and one of its checkpoints."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from libai.checkpoint import Checkpointer, manifest
from libai.checkpoint.catalog import LAST
from libai.checkpoint.store import open_store, protocol_of, redact
from libai.config import LazyConfig, try_get_key
from libai.errors import CheckpointError, ConfigError
from libai.hub import run_tokenizer
from libai.hub.pretrained import pretrained_vocab_size, weights_to_follow
from libai.models import build_model
from libai.runtime import nn
from libai.tokenizer.build import fit_vocabulary
from libai.utils.provenance import read_record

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
    return LazyConfig.load(config_file or _config_file(path))


def _config_file(path: PathLike) -> Path:
    if protocol_of(os.fspath(path)) is None and not is_run(path):
        state = f"has no {RUN_CONFIG} or {manifest.MANIFEST}" if os.path.isdir(path) else "is not a folder"
        raise CheckpointError(f"{path} {state}. Name a run's train.output_dir, or a checkpoint in it.")
    for folder in Path(path), Path(os.path.abspath(path)).parent:
        if os.path.isfile(folder / RUN_CONFIG):
            return folder / RUN_CONFIG
    raise ConfigError(
        f"There is no {RUN_CONFIG} in or beside {redact(os.fspath(path))} to say what the model is. Copy the "
        "run's there, or give it to `libai export` as --config."
    )


def open_run(path: PathLike, config_file: PathLike | None = None) -> Run:
    """The model of a checkpoint, or of a run's newest, on the layout in force and not on the run's own."""
    config_path = Path(config_file or _config_file(path))
    # With a config from elsewhere, the run's own files are still those in or beside the checkpoint.
    places = config_path.parent, Path(path), Path(os.path.abspath(path)).parent
    _allow_the_runs_imports(next((at for at in places if os.path.isfile(at / "run.json")), places[0]))
    cfg = run_config(path, config_path)
    if "model" not in cfg:
        raise ConfigError(f"The config of {redact(os.fspath(path))} has no `model`.")
    saving = try_get_key(cfg, "train.checkpointer") or {}
    options = saving.get("storage_options")
    location = _checkpoint_of(os.fspath(path), saving.get("save_dir"), options)
    saved = manifest.read(open_store(location, options))
    trainer_state = saved.objects.get("trainer", {}).get("state", {}) if saved else {}

    tokenizer, tokenization = None, try_get_key(cfg, "tokenization")
    if tokenization is not None or "tokenizer" in trainer_state:
        folder = next((at for at in places if os.path.isdir(at / run_tokenizer.FOLDER)), places[0])
        tokenizer = run_tokenizer.load(tokenization, trainer_state.get("tokenizer"), folder)
    if tokenization is not None:
        fit_vocabulary(cfg, tokenizer, pretrained_vocab_size(cfg.get("model")))
    with weights_to_follow():
        model = build_model(cfg.model)
    Checkpointer(model, storage_options=options).load(location, checkpointables=[])
    if names := trainer_state.get("label_names"):
        model.label_names = names
    return Run(cfg, model.eval(), tokenizer, redact(location))


def _checkpoint_of(location: str, save_dir: str | None, options: Any) -> str:
    if manifest.MANIFEST in open_store(location, options).list():
        return location
    # Only a run's own folder stands for its save_dir. Any other path may be a checkpoint's, misspelt.
    for folder in filter(None, (location, save_dir if is_run(location) else None)):
        if newest := Checkpointer(nn.Module(), folder, storage_options=options).get_checkpoint_file():
            return newest
    raise CheckpointError(f"The run {redact(location)} has no complete checkpoint.")


def _allow_the_runs_imports(folder: Path) -> None:
    """The config may name modules beside the training script, or in the folder where training was started.

    These come last on the import path, so that they never replace a module that is found without them.
    """
    record = read_record(folder) or {}
    for place in record.get("script_folder"), record.get("working_folder"):
        if isinstance(place, str) and os.path.isabs(place) and place not in sys.path:
            sys.path.append(place)
