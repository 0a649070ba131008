"""The part of a config that the run plan depends on, as typed and checked values."""

import math
from dataclasses import dataclass

from omegaconf import DictConfig, OmegaConf

from libai.config import try_get_key
from libai.errors import ConfigError
from libai.parallel.mesh import LayoutSettings, positive_int


@dataclass(frozen=True)
class RunSettings:
    """What a user asks for. Of the three batch sizes, those that are None are derived from the others."""

    layout: LayoutSettings = LayoutSettings()
    micro_batch_size: int | None = None
    accumulation_steps: int | None = None
    global_batch_size: int | None = None
    shrink_micro_batch: bool = False
    graph: bool = True
    graph_required: bool = False
    amp: bool | str = False  # True for the best 16-bit type of the device, or the name of one
    names_amp_dtype: bool = False
    native_dropout: bool = False
    recompute: bool = False
    trace_iteration: int | None = None
    bitwise: bool = False
    own_graph: bool = False  # the config names a graph class other than LiBai's, or the trainer builds one

    @classmethod
    def read(cls, cfg: DictConfig, own_graph: bool = False) -> "RunSettings":
        """`own_graph` says that the trainer has its own `build_graph`, which no config shows."""
        train, zero = cfg.train, cfg.train.zero_optimization
        _check_other_keys(train)
        if zero.enabled and zero.stage not in (1, 2, 3):
            raise ConfigError(f"train.zero_optimization.stage must be 1, 2 or 3, not {zero.stage!r}.")
        micro, steps, whole = (
            None if train[key] is None else positive_int(train[key], f"train.{key}")
            for key in ("train_micro_batch_size", "num_accumulation_steps", "global_batch_size")
        )
        layout: dict = OmegaConf.to_container(train.dist, resolve=True)  # type: ignore[assignment]
        return cls(
            layout=LayoutSettings.read(layout, zero.stage if zero.enabled else 0),
            micro_batch_size=micro,
            accumulation_steps=steps,
            global_batch_size=whole,
            shrink_micro_batch=bool(train.shrink_micro_batch),
            graph=bool(try_get_key(cfg, "graph.enabled", default=True)),
            graph_required=bool(try_get_key(cfg, "graph.required", default=False)),
            amp=bool(train.amp.enabled) and (train.amp.dtype or True),
            names_amp_dtype=train.amp.dtype is not None,
            native_dropout=bool(train.native_dropout),
            recompute=bool(train.activation_checkpoint.enabled),
            trace_iteration=train.dist.pipeline_trace_iter,
            bitwise=bool(train.bitwise),
            own_graph=own_graph
            or any(
                _is_own_graph(try_get_key(cfg, f"graph.{kind}_graph._target_")) for kind in ("train", "eval")
            ),
        )


def _is_own_graph(target: str | type | None) -> bool:
    """`target` is a class or its import path, which differs with the module that it was imported from."""
    if target is None:
        return False
    path = target if isinstance(target, str) else f"{target.__module__}.{getattr(target, '__name__', '')}"
    return not (path.startswith("libai.") and path.endswith(".GraphBase"))


def _check_other_keys(train: DictConfig) -> None:
    """Mistakes in keys that are used only later in the run, found now so that they cost no work."""
    for key in "start_iter", "consumed_train_samples", "consumed_valid_samples":
        if train[key]:
            raise ConfigError(
                f"train.{key}={train[key]} cannot be set: progress comes from a checkpoint, by --resume."
            )
    if train.amp.dtype not in (None, "bfloat16", "float16"):
        raise ConfigError(f'train.amp.dtype must be "bfloat16", "float16" or None, not {train.amp.dtype!r}.')
    positive_int(train.test_micro_batch_size, "train.test_micro_batch_size")
    positive_int(train.log_period, "train.log_period")
    positive_int(train.evaluation.eval_iter, "train.evaluation.eval_iter")
    for key in "time_limit_minutes", "checkpointer.period_minutes":
        minutes = OmegaConf.select(train, key)
        if minutes is not None and (type(minutes) not in (int, float) or not minutes > 0):
            raise ConfigError(f"train.{key} must be null or a number above 0, not {minutes!r}.")
    if type(train.seed) is not int or train.seed < 0:
        raise ConfigError(f"train.seed must be a whole number of at least 0, not {train.seed!r}.")
    for key, most in ("train_iter", math.inf), ("train_epoch", math.inf), ("warmup_ratio", 1):
        if type(train[key] or 0) not in (int, float) or not 0 <= (train[key] or 0) <= most:
            raise ConfigError(f"train.{key} must be a number from 0 to {most}, not {train[key]!r}.")
