"""What the trainer does once with a new optimizer."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from libai import parallel
from libai.errors import ConfigError
from libai.optim.contents import parameters_of
from libai.optim.history import History
from libai.optim.needs import needs_of
from libai.optim.state import create_state, step_sbp, update_sbp
from libai.runtime import nn

logger = logging.getLogger(__name__)


def prepare_optimizer(optimizer: Any, model: nn.Module, rebuild: Callable[[], Any]) -> None:
    """Create the optimizer's state and start its history. `rebuild()` builds another like it, for thawed parameters."""
    name, needs = type(optimizer).__name__, needs_of(optimizer)
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError as error:
        raise ConfigError(
            f"The trainer calls {name}.step() without arguments, after the backward pass, but {error}. "
            "Give `closure` the default None. An optimizer that runs the model again needs a `run_step` of its own."
        ) from None
    if any(not parallel.same_sbp(step_sbp(p, needs), update_sbp(p)) for p in parameters_of(optimizer)):
        logger.info(
            "%s is given whole tensors, so each step gathers the parameters, gradients and state that are split. "
            "An optimizer that works element by element avoids this with `elementwise = True`.",
            name,
        )
    create_state(optimizer)
    History(optimizer, model, rebuild)
