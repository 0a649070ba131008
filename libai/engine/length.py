"""A run's length in iterations, and the schedule over it. Unlike the plan, these need the data's size."""

import logging
import math
from typing import Any

from omegaconf import DictConfig

from libai.config import try_get_key
from libai.config.instantiate import resolve_target
from libai.config.names import parameters, takes_any_keyword
from libai.errors import ConfigError

logger = logging.getLogger(__name__)


def resolve_length(cfg: DictConfig, dataset_size: int | None) -> None:
    """Turn epochs, samples and ratios into iterations, in `cfg.train`."""
    train, batch = cfg.train, cfg.train.global_batch_size

    def iterations(epochs: float | None, key: str) -> int:
        if epochs and dataset_size is None:
            raise ConfigError(f"train.{key} needs a train loader whose data set has a length.")
        return math.ceil((dataset_size or 0) * (epochs or 0) / batch)

    by_samples = math.ceil((train.train_samples or 0) / batch)
    train.train_iter = max(
        int(train.train_iter or 0), iterations(train.train_epoch, "train_epoch"), by_samples
    )
    if not train.train_iter:
        raise ConfigError("There is nothing to train: set train.train_iter or train.train_epoch above 0.")
    train.warmup_iter = math.ceil(round(train.train_iter * (train.warmup_ratio or 0), 9))
    train.samples = train.train_iter * batch
    if epochs := train.checkpointer.save_model_after_n_epoch:
        train.checkpointer.period = iterations(epochs, "checkpointer.save_model_after_n_epoch")
    if epochs := train.evaluation.eval_after_n_epoch:
        train.evaluation.eval_period = iterations(epochs, "evaluation.eval_after_n_epoch")
    _resolve_schedule(cfg)


def schedule_config(cfg: DictConfig) -> Any:
    """The lazy learning-rate schedule; None for a constant rate."""
    node = try_get_key(cfg, "lr_scheduler")
    return cfg.train.scheduler if node is None else node


def _resolve_schedule(cfg: DictConfig) -> None:
    node, train = schedule_config(cfg), cfg.train
    if node is None:
        return
    if node is not train.scheduler and train.scheduler is not None:
        logger.info("The top-level lr_scheduler is used, and train.scheduler is not.")
    takes = parameters(target := resolve_target(node["_target_"]))
    for key, value in ("max_iter", train.train_iter), ("warmup_iter", train.warmup_iter):
        if key in takes and node.get(key) is None:
            node[key] = value
        elif key in takes and node[key] != value:
            # Configs for the original LiBai hold a 0 here as a placeholder, which it would overwrite.
            level = logging.WARNING if value and not node[key] else logging.INFO
            message = "The schedule's own %s=%s is used, not the run's %s. Set it to None for the run's."
            logger.log(level, message, key, node[key], value)
    if train.warmup_iter and "warmup_iter" not in takes:
        effect = "may have no effect" if takes_any_keyword(target) else "has no effect"
        logger.warning("train.warmup_ratio %s: the schedule has no parameter warmup_iter.", effect)
    if node.get("milestones") is not None:
        node.milestones = tuple(
            int(round(m * train.train_iter, 9)) if 0 < m < 1 else m for m in node.milestones
        )
