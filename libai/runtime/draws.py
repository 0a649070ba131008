"""A way to step in before OneFlow's random ops, and to learn that a tensor's first two axes were swapped.

OneFlow draws from one generator in each process, so its numbers depend on how a batch is split. In a training step,
`libai.layers.own_draws` gives numbers that depend on the sample instead, and for that it must know the batch axis.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import oneflow as flow

_RANDOM = """
    dropout dropout1d dropout2d dropout3d rand randn randint rand_like randn_like randint_like bernoulli normal
    randperm multinomial gumbel_softmax rrelu uniform_ normal_ bernoulli_ exponential_
"""
_REORDERING = "transpose permute swapaxes swapdims movedim"


class Observer(Protocol):
    def draw(self, name: str, op: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """Called in place of the random op `name`."""

    def swapped(self, shape: tuple[int, ...]) -> None:
        """Told the new shape of a tensor whose first two axes have changed places."""


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def install() -> None:
    flow.rand_like = _rand_like  # OneFlow lacks it
    wrapped: dict[Any, Any] = {}
    for names, wrap in (_RANDOM, _drawing), (_REORDERING, _reordering):
        for owner in flow.Tensor, flow, flow.nn.functional, flow._C:
            for name in (name for name in names.split() if name in vars(owner)):
                if (op := getattr(owner, name)) not in wrapped:
                    wrapped[op] = functools.wraps(op)(wrap(name, op))
                    if owner is not flow.Tensor:  # a config can name it, and its YAML then has this path
                        wrapped[op].__module__, wrapped[op].__qualname__ = owner.__name__, name
                setattr(owner, name, wrapped[op])


def _rand_like(input: flow.Tensor, **options: Any) -> flow.Tensor:
    return flow.rand(tuple(input.shape), **{"dtype": input.dtype, "device": input.device, **options})


def _drawing(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        if (watching := observer.get()) is None:
            return op(*args, **kwargs)
        token = observer.set(None)  # one random op may be made of others
        try:
            return watching.draw(name, op, args, kwargs)
        finally:
            observer.reset(token)

    return draw


def _reordering(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    def reorder(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if (watching := observer.get()) is not None and result.ndim > 1:
            given = (value for value in (*args, *kwargs.values()) if not isinstance(value, flow.Tensor))
            axes = [
                axis % result.ndim
                for value in given
                for axis in ([value] if hasattr(value, "real") else value)
            ]
            if axes[:2] == [1, 0] or axes == [0, 1] and name != "permute":
                watching.swapped(tuple(result.shape))
        return result

    return reorder
