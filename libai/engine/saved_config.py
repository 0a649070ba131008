"""The run's config as it is saved: the same on all ranks, and fit to rerun on any number of them."""

import copy
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from libai import parallel
from libai.config import LazyConfig
from libai.config.compare import differing, read_flat, without_secrets
from libai.engine.plan import RunPlan
from libai.engine.run_folder import unused_name
from libai.errors import ConfigError

logger = logging.getLogger(__name__)


def as_saved(cfg: DictConfig) -> dict[str, Any]:
    """`cfg` as a flat table, the way that it loads from YAML. What cannot be saved is refused here."""
    with tempfile.TemporaryDirectory() as scratch:
        LazyConfig.save(cfg, path := Path(scratch, "config.yaml"))
        return read_flat(path)


def refuse_differing_configs(values: Mapping[str, Any]) -> None:
    configs = parallel.all_gather_py_object(values)
    for rank, other in enumerate(configs):
        if found := differing(configs[0], other):
            listed = _listed(found, "{} is {!r} and {!r}")
            raise ConfigError(
                f"The configs of ranks 0 and {rank} differ: {listed}. Start every host with the same."
            )


def save_config(cfg: DictConfig, folder: Path) -> None:
    """Write config.yaml. An earlier one that differs is kept beside it, with a warning."""
    path = folder / "config.yaml"
    if path.exists() and (found := differing(read_flat(path), as_saved(cfg))):
        shutil.copy(path, folder / (kept := unused_name(folder, "config", "yaml")))
        listed = _listed(found, "{} was {!r} and is now {!r}")
        logger.warning(
            "The run goes on with another config (the earlier one is kept as %s): %s.", kept, listed
        )
    LazyConfig.save(cfg, path)


def rerunnable(cfg: DictConfig, plan: RunPlan) -> Any:
    """`cfg` with the global batch fixed, and with what follows from the number of ranks left open."""
    saved = copy.deepcopy(cfg)
    saved.train.update(
        global_batch_size=plan.global_batch_size,
        train_micro_batch_size=plan.micro_batch_size,
        num_accumulation_steps=None,
        shrink_micro_batch=True,
    )
    saved.train.dist.data_parallel_size = None
    saved.train.pop("resume", None)
    saved.dataloader.pop("consumed_samples", None)
    return saved


def _listed(found: Mapping[str, Sequence[Any]], wording: str) -> str:
    return "; ".join(
        wording.format(key, *(without_secrets(key, value) for value in pair)) for key, pair in found.items()
    )
