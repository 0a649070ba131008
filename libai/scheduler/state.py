"""A scheduler's progress as JSON, kept apart from its settings.

OneFlow's `state_dict` mixes the two, so loading it would silently undo a changed `train_iter` or rate.
"""

import json
import logging
import math
from typing import Any

from libai.errors import CheckpointError
from libai.optim.history import history_of
from libai.runtime import flow, private

logger = logging.getLogger(__name__)
_Plateau = flow.optim.lr_scheduler.ReduceLROnPlateau


def _rates(scheduler: Any) -> list[float]:
    groups = scheduler.optimizer.param_groups if hasattr(scheduler, "optimizer") else []
    return [float(group["lr"]) for group in groups]


def _set_rates(scheduler: Any, rates: list[float]) -> None:
    if rates:  # a group that was added after the scheduler was built may have none
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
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
    elif hasattr(scheduler, "optimizer"):
        state["edits"] = _edits(scheduler)
    return state


def _edits(scheduler: Any) -> list[dict[str, Any]]:
    """The groups whose next rate, or base rate in the scheduler, is one that a hook has set."""
    history, edits = history_of(scheduler.optimizer), []
    groups, bases = scheduler.optimizer.param_groups, getattr(scheduler, "base_lrs", [])
    for index, (group, rate) in enumerate(zip(groups, private.scheduled_rates(scheduler), strict=False)):
        first = history.first_rate(
            group
        )  # None for a group that was added later, which has no base rate either
        base = bases[index] if index < len(bases) else first
        if base != first or group["lr"] != rate:
            edits.append({"group": index, "first": first and float(first), "base": base and float(base)})
    return edits


def _replay_with_edits(scheduler: Any, state: dict[str, Any]) -> None:
    """A hook's edits hold unless the config now gives that group another rate."""
    groups = scheduler.optimizer.param_groups if state.get("edits") else []
    edits = [
        edit
        for edit in state.get("edits", ())
        if edit["group"] < len(groups)
        and history_of(scheduler.optimizer).first_rate(groups[edit["group"]]) == edit["first"]
    ]
    for edit in edits:
        if edit["base"] != edit["first"] and edit["group"] < len(scheduler.base_lrs):
            scheduler.base_lrs[edit["group"]] = edit["base"]
    _replay(scheduler, state["last_step"])
    for edit in edits:
        groups[edit["group"]]["lr"] = state["rates"][edit["group"]]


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
        _replay_with_edits(scheduler, state)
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
        _set_rates(scheduler, private.scheduled_rates(scheduler))
    for _ in range(step - scheduler.last_step):
        scheduler.step()
