"""A scheduler's progress as JSON, kept apart from its settings.

OneFlow's `state_dict` mixes the two, so loading it would silently undo a changed `train_iter` or rate.
"""

import json
import logging
import math
from typing import Any

from libai.errors import CheckpointError
from libai.runtime import flow

logger = logging.getLogger(__name__)
_Plateau = flow.optim.lr_scheduler.ReduceLROnPlateau


def _rates(scheduler: Any) -> list[float]:
    groups = scheduler.optimizer.param_groups if hasattr(scheduler, "optimizer") else []
    return [float(group["lr"]) for group in groups]


def _set_rates(scheduler: Any, rates: list[float]) -> None:
    if rates:
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def _has_own_state(scheduler: Any) -> bool:
    method = getattr(scheduler, "state_dict", None)
    return method is not None and not method.__module__.startswith(("oneflow.", "libai."))


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    """What `restore_scheduler` needs, as strict JSON values.

    A scheduler of your own needs nothing if its rates follow from the number of steps. If they depend on
    anything else, give it a `state_dict` of JSON values and a `load_state_dict`.
    """
    name = type(scheduler).__name__
    state = {"last_step": getattr(scheduler, "last_step", None), "rates": _rates(scheduler)}
    if _has_own_state(scheduler):
        try:
            state["own"] = {name: json.loads(json.dumps(scheduler.state_dict(), allow_nan=False))}
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{name}.state_dict() must hold only JSON values: {error}.") from None
    elif isinstance(scheduler, _Plateau):
        best = scheduler.best if math.isfinite(scheduler.best) else None
        state["plateau"] = [best, scheduler.num_bad_steps, scheduler.cooldown_counter]
    elif state["last_step"] is None:
        raise CheckpointError(
            f"The scheduler {name} cannot be saved. Derive it from one of OneFlow's, "
            "or give it state_dict() and load_state_dict()."
        )
    return state


def restore_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    """Bring a newly built scheduler, and its optimizer's rates, to the step that `state` was taken at."""
    name, step, saved = type(scheduler).__name__, state["last_step"], state["rates"]
    same_groups = len(saved) == len(_rates(scheduler))
    if name in state.get("own", {}) and same_groups:
        _set_rates(scheduler, saved)
        scheduler.load_state_dict(state["own"][name])
    elif "plateau" in state and isinstance(scheduler, _Plateau) and same_groups:
        best, scheduler.num_bad_steps, scheduler.cooldown_counter = state["plateau"]
        scheduler.best = scheduler.mode_worse if best is None else best
        scheduler.last_step = step
        _set_rates(scheduler, saved)
    elif step is None or isinstance(scheduler, _Plateau) or not hasattr(scheduler, "last_step"):
        logger.warning("The checkpoint's scheduler state does not fit %s, which starts afresh.", name)
    else:
        _replay(scheduler, step)
    if _rates(scheduler) != saved:
        logger.warning(
            "The schedule has changed since the checkpoint: the next learning rates are %s, not %s.",
            _rates(scheduler),
            saved,
        )


def _replay(scheduler: Any, step: int) -> None:
    """Take every step again, since a user's scheduler may compute each rate from the one before."""
    if scheduler.last_step > step:
        scheduler.last_step = -1
        _set_rates(scheduler, getattr(scheduler, "base_lrs", []))
    else:
        # Loading the optimizer may have overwritten the rates that the scheduler last set.
        _set_rates(scheduler, getattr(scheduler, "_last_lr", []))
    for _ in range(step - scheduler.last_step):
        scheduler.step()
