"""Checks of a whole training config, made before any work starts."""

from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import DictConfig

from libai.config.known_keys import DEFAULT_FILES, defaults, known_keys
from libai.config.nodes import as_config, config_errors, is_call, nearest, unresolved
from libai.config.quoted import refuse_quoted_values
from libai.errors import ConfigError

# Similarity, as difflib counts it: train_itr to train_iter is 0.95, and gpt_model to model is 0.71.
_NEAR = 0.8
_REMEDIES = {
    "model": "model = LazyCall(MyModel)(...)",
    "dataloader": "dataloader = dict(train=LazyCall(build_nlp_train_loader)(dataset=...))",
    "train": "from configs.common.train import train",
    "optim": "from configs.common.optim import optim",
    "graph": "from configs.common.models.graph import graph",
}


def check_config(
    cfg: DictConfig, required: Sequence[str] = ("model", "dataloader", "train", "optim", "graph")
) -> list[str]:
    """Refuse a config that lacks a section or has a number in quotes. Returns a warning for each likely slip."""
    with config_errors():
        missing = [name for name in required if not isinstance(cfg.get(name), DictConfig)]
        if missing:
            lines = [_how_to_add(name, cfg) for name in missing]
            raise ConfigError("\n  ".join([f"The config has no section {', '.join(missing)}.", *lines]))
        refuse_quoted_values(cfg)
        return list(_suspects(unresolved(cfg), (), None))


def _how_to_add(name: str, cfg: DictConfig) -> str:
    close = nearest(name, (key for key in cfg if key != name), cutoff=0.5)
    rename = f", or rename {close} if that is meant" if close else ""
    return f"Add `{_REMEDIES.get(name, f'{name} = dict(...)')}`{rename}."


def _suspects(value: Any, path: tuple[Any, ...], parent: Any) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _suspects(item, (*path, index), value)
    if not isinstance(value, dict):
        return
    known = known_keys(value, path, parent)
    prefix = "".join(f"{part}." for part in path)
    for key, item in value.items():
        if key not in known and (close := nearest(key, known, cutoff=_NEAR)):
            yield f"{prefix}{key} is not a key that LiBai knows. Did you mean {prefix}{close}?"
        yield from _suspects(item, (*path, key), value)


def with_defaults(cfg: DictConfig) -> DictConfig:
    """Give `train` and `graph` the shipped keys that they lack, in place. Returns `cfg`."""
    with config_errors():
        if isinstance(cfg.get("train"), DictConfig) and "random_by_sample" not in cfg.train:
            cfg.train.random_by_sample = (
                False  # a config from before this key keeps the random numbers that it had
            )
        for section in DEFAULT_FILES:
            if isinstance(cfg.get(section), DictConfig):
                _fill(cfg[section], defaults(section))
    return cfg


def _fill(node: DictConfig, shipped: dict[str, Any]) -> None:
    present = unresolved(node)
    for key, default in shipped.items():
        if key not in present:
            node[key] = as_config(default)
        elif all(isinstance(each, dict) and not is_call(each) for each in (default, present[key])):
            _fill(node[key], default)
