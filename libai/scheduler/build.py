"""A scheduler from its lazy config."""

from typing import Any

from omegaconf import DictConfig

from libai.config import instantiate


def build_lr_scheduler(cfg: DictConfig, optimizer: Any) -> Any:
    """Call the lazy `cfg` with `optimizer`. The config is left as it was."""
    return instantiate(cfg, optimizer=optimizer)
