"""What all loader classes share: building the model, and filling it from a state dict that rank 0 has."""

import copy
import logging
import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

from libai import parallel
from libai.checkpoint.weights import get_missing_parameters_message, get_unexpected_parameters_message, listed
from libai.config.nodes import as_config, is_call
from libai.errors import ConfigError, HubError, WeightsMisfitError
from libai.hub import state_dicts
from libai.models import build_model
from libai.runtime import nn

T = TypeVar("T")
logger = logging.getLogger(__name__)


class ModelLoader:
    """Builds a model on the layout in force and gives it stored weights. Every rank makes one and calls `load()`.

    Args:
        model: a class, which is called with `cfg=libai_cfg`, or a lazy call, whose `cfg` is replaced.
            After `load()` this attribute is the built model.
        libai_cfg: the model's settings. None stands for the lazy call's own.
        pretrained_model_path: where the weights are.
        kwargs: kept as `self.kwargs`. With `output_loading_info=True`, `load()` returns the model and a dict
            with the lists `missing_keys`, `unexpected_keys`, `mismatched_keys` and `error_msgs`.

    A subclass sets `base_model_prefix_2` to the attribute under which a model with a head keeps its trunk, such as
    "bert". That prefix is added or removed, so that a trunk's weights fit a model with a head, and the reverse.
    `base_model_prefix_1` is the trunk's name in transformers, for the subclass's own use.
    """

    base_model_prefix_1: str | None = None
    base_model_prefix_2: str | None = None

    def __init__(
        self,
        model: Any,
        libai_cfg: MutableMapping | None,
        pretrained_model_path: str | os.PathLike,
        **kwargs: Any,
    ) -> None:
        if libai_cfg is None:
            libai_cfg = model["cfg"] if is_call(model) and "cfg" in model else as_config({})
        self.model: Any = model
        self.libai_cfg: Any = libai_cfg
        self.pretrained_model_path = pretrained_model_path
        self.output_loading_info = kwargs.pop("output_loading_info", False)
        self.kwargs = kwargs
        self.origin_libai_cfg: Any = copy.deepcopy(libai_cfg)
        self.changed_keys: set[str] = set()

    def load(self) -> Any:
        """The model with its weights, in evaluation mode."""
        raise NotImplementedError("Derive a loader from ModelLoaderHuggerFace or ModelLoaderLiBai.")

    def _update_cfg(self, keys_libai: str, value_target: Any) -> None:
        """Set a key of `libai_cfg`, if it has that key."""
        if keys_libai in self.libai_cfg:
            if self.libai_cfg[keys_libai] != value_target:
                self.changed_keys.add(keys_libai)
            self.libai_cfg[keys_libai] = value_target

    def _update_cfg_log(self) -> None:
        """Say which keys `_update_cfg` has changed."""
        if self.changed_keys and parallel.is_main_process():
            changes = ", ".join(f"{key}={self.libai_cfg[key]!r}" for key in sorted(self.changed_keys))
            logger.warning("To fit %s, libai_cfg now has %s.", self.pretrained_model_path, changes)

    def _state_dict_to_global(self, flow_state_dict: dict | None = None, mode: str = "libai") -> dict:
        """Rank 0's state dict as global tensors that lie as those of `self.model` do, which must be built.

        Every rank calls this, and the other ranks may pass None. The dict is also changed in place. `mode` makes
        no difference, because each tensor tells whether it is local or global.
        """
        placed = state_dicts.to_global(
            flow_state_dict, self.model.state_dict(), self.base_model_prefix_2 or ""
        )
        if flow_state_dict is None:
            return placed
        flow_state_dict.clear()
        flow_state_dict.update(placed)
        return flow_state_dict

    def _load_pretrained_model(
        self,
        model: nn.Module,
        state_dict: Mapping | None,
        pretrained_model_path: str | os.PathLike,
        ignore_mismatched_sizes: bool = False,
    ) -> tuple[nn.Module, list, list, list, list]:
        """Copy `state_dict` into `model`, on every rank.

        Returns the model, the missing keys, the unexpected keys, the (key, stored shape, model's shape) of tensors
        that `ignore_mismatched_sizes` let keep their initial values, and a list of errors. That list is always
        empty, since errors are raised, and before any weight has changed.
        """
        targets = model.state_dict()
        fit = state_dicts.fit(state_dict, targets, self.base_model_prefix_2 or "")
        misshapen = listed(
            f"{key}: {stored} stored, {ours} in the model" for key, stored, ours in fit.mismatched
        )
        if misshapen and not ignore_mismatched_sizes:
            raise WeightsMisfitError(
                f"The weights of {pretrained_model_path} do not fit {type(model).__name__}. There is a size "
                f"mismatch for:{misshapen}\nCheck that libai_cfg has the sizes that they were trained with."
            )
        state_dicts.copy_in(state_dict, targets, fit.sources)
        if parallel.is_main_process():
            logger.info("Loaded %d tensors from %s.", len(fit.sources), pretrained_model_path)
            if fit.missing:
                logger.warning(
                    "%s\nThey keep their initial values.", get_missing_parameters_message(fit.missing)
                )
            if fit.unexpected:
                logger.warning("%s", get_unexpected_parameters_message(fit.unexpected))
            if misshapen:
                logger.warning("These have another shape, and keep their initial values:%s", misshapen)
        return model, fit.missing, fit.unexpected, fit.mismatched, []

    def _build_and_fill(self, state_dict: dict | None, mode: str) -> Any:
        if not isinstance(self.model, nn.Module):
            if not is_call(self.model) and not callable(self.model):
                raise ConfigError(
                    f"A loader's model is a class or a LazyCall of one, not {self.model!r:.100}."
                )
            call = self.model if is_call(self.model) else {"_target_": self.model}
            self.model = build_model({**call, "cfg": as_config(self.libai_cfg)})
        state_dict = self._state_dict_to_global(state_dict, mode=mode)
        return self._result(*self._load_pretrained_model(self.model, state_dict, self.pretrained_model_path))

    def _result(self, model: nn.Module, *lists: list) -> Any:
        self.model = model.eval()
        names = "missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs"
        return (model, dict(zip(names, lists, strict=True))) if self.output_loading_info else model


def on_rank0(work: Callable[[], T]) -> T | None:
    """Run `work` on rank 0 alone. If it fails there, the other ranks raise too, instead of waiting for ever."""
    if not parallel.is_main_process():
        if (failure := parallel.broadcast_py_object(None)) is not None:
            raise HubError(f"Rank 0 could not read the weights. {failure}")
        return None
    try:
        result = work()
    except Exception as error:
        parallel.broadcast_py_object(f"{type(error).__name__}: {error}")
        raise
    parallel.broadcast_py_object(None)
    return result
