"""An optimizer from its lazy config, and the parameter groups that it is given."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import DictConfig

from libai.config import instantiate
from libai.errors import ConfigError, ModelError
from libai.optim.contents import parts_of
from libai.runtime import nn, private
from libai.runtime.optimizers import options_of

logger = logging.getLogger(__name__)

Group = dict[str, Any]


def build_optimizer(cfg: DictConfig, model: nn.Module) -> Any:
    """Call the lazy `cfg.params` with `model`, and `cfg` with the result. The config is left as it was."""
    if cfg.get("params") is None:
        params = get_default_optimizer_params(model)
    elif isinstance(cfg["params"], Mapping) and "_target_" in cfg["params"]:
        params = instantiate(cfg["params"], model=model)
    else:
        raise ConfigError(
            "optim.params must be a lazy call that takes `model`, such as "
            f"LazyCall(get_default_optimizer_params)(), not {cfg['params']!r}."
        )
    groups = params if isinstance(params, list | tuple) else ()
    given = {key for group in groups if isinstance(group, dict) for key in options_of(group)}
    optimizer = instantiate(cfg, params=params)
    # OneFlow keeps any key in a group, so a misspelt option would have no effect and raise nothing.
    known = {"clip_grad_max_norm", "clip_grad_norm_type"}
    known.update(key for part in parts_of(optimizer).values() for key in getattr(part, "defaults", ()))
    if unknown := sorted(given - known):
        logger.warning(
            "optim.params sets %s, which %s does not declare; its options are %s.",
            unknown,
            type(optimizer).__name__,
            sorted(known),
        )
    return optimizer


def _norm_types() -> tuple[type, ...]:
    from libai.layers import LayerNorm, RMSLayerNorm

    return (
        LayerNorm,
        RMSLayerNorm,
        nn.LayerNorm,
        nn.RMSLayerNorm,
        nn.RMSNorm,
        nn.GroupNorm,
        *private.BATCH_NORMS,
    )


def _clip_options(max_norm: float | None, norm_type: float | None) -> Group:
    if max_norm is None:
        if norm_type is not None:
            logger.warning(
                "Gradients are not clipped: clip_grad_norm_type is set, clip_grad_max_norm is not."
            )
        return {}
    options = {"clip_grad_max_norm": max_norm, "clip_grad_norm_type": 2.0 if norm_type is None else norm_type}
    for key, value in options.items():
        try:
            options[key] = float(value)  # also the string "inf"
            valid = options[key] > 0
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise ConfigError(
                f"optim.params.{key} must be a number above 0, not {value!r}. "
                "To turn clipping off, set clip_grad_max_norm and clip_grad_norm_type to None."
            )
    return options


def get_default_optimizer_params(
    model: nn.Module,
    base_lr: float | None = None,
    weight_decay: float | None = None,
    weight_decay_norm: float | None = None,
    weight_decay_bias: float | None = None,
    clip_grad_max_norm: float | None = None,
    clip_grad_norm_type: float | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Group]:
    """Group the trainable parameters by their options, in the model's order. None means the optimizer's own.

    Later ones win: `weight_decay`, `weight_decay_norm`, `weight_decay_bias`, `overrides` by leaf name
    (`{"bias": {"lr": 0.1}}`), and `overrides` by full dotted name. The norm type defaults to 2.
    """
    shared = {key: x for key, x in (("lr", base_lr), ("weight_decay", weight_decay)) if x is not None}
    shared |= _clip_options(clip_grad_max_norm, clip_grad_norm_type)
    overrides, norms = overrides or {}, _norm_types()

    groups: dict[int, Group] = {}  # by identity, so that a tied parameter comes once
    names: set[str] = set()
    for path, module in model.named_modules():
        for leaf, param in module.named_parameters(recurse=False):
            aliases = (leaf, f"{path}.{leaf}" if path else leaf)
            names.update(aliases)
            if not param.requires_grad:
                continue
            if id(param) not in groups:
                group = groups[id(param)] = {"params": [param], **shared}
                if weight_decay_norm is not None and isinstance(module, norms):
                    group["weight_decay"] = weight_decay_norm
                if weight_decay_bias is not None and leaf == "bias":
                    group["weight_decay"] = weight_decay_bias
            for alias in aliases:
                groups[id(param)].update(overrides.get(alias, {}))

    if unknown := sorted(set(overrides) - names):
        leaves = sorted(name for name in names if "." not in name)
        logger.warning(
            "optim.params.overrides names %s, which the model does not have, so that has no effect. "
            "Use a parameter's full dotted name, or one of the leaf names %s.",
            unknown,
            leaves,
        )
    if not groups:
        raise ModelError("The model has no parameter that requires a gradient, so there is nothing to train.")
    return reduce_param_groups(groups.values())


def _expand_param_groups(params: Iterable[Group]) -> list[Group]:
    """One group per parameter. Where groups share a parameter, the later one's options win."""
    single: dict[int, Group] = {}
    for group in params:
        for param in group["params"]:
            single.setdefault(id(param), {}).update(group, params=[param])
    return list(single.values())


def reduce_param_groups(params: Iterable[Group]) -> list[Group]:
    """Merge groups with equal options, in order of first appearance."""
    merged: list[tuple[Group, list[Any]]] = []
    for options in _expand_param_groups(params):
        members = options.pop("params")
        # A search, since options such as a list of betas cannot be hashed.
        for known, others in merged:
            if known == options:
                others.extend(members)
                break
        else:
            merged.append((options, members))
    return [{**options, "params": members} for options, members in merged]
