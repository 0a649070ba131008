"""A way to step in before every common op that takes several tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import oneflow as flow

from libai.runtime.patches import replaced

_OPERATORS = "add sub mul truediv pow matmul iadd isub imul itruediv lt le gt ge eq ne and or getitem setitem"
_BOTH = (
    "add sub mul div pow addcdiv addcmul addmm lerp matmul mm mv bmm dot outer max min maximum minimum where "
    "masked_fill gather scatter index_select lt le gt ge eq ne equal allclose logical_and logical_or"
)
_METHODS = "add_ sub_ mul_ div_ addcdiv_ addcmul_ lerp_ masked_fill_ fill_ copy_ to"
_FUNCTIONS = "cat stack einsum tensordot"
_WRITING_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"}

Op = Callable[..., Any]


@contextlib.contextmanager
def wrapping_ops_of_several_tensors(wrap: Callable[[Op, bool], Op]) -> Iterator[None]:
    """Inside, each such op is `wrap(op, writes_to_its_first_operand)`, and a global tensor has a `device`."""
    methods = [*(f"__{name}__" for name in _OPERATORS.split()), *_BOTH.split(), *_METHODS.split()]
    local_device = flow.Tensor.device
    device = property(lambda x: flow.device(x.placement.type) if x.is_global else local_device.__get__(x))
    convert = flow.Tensor.to

    def to(x: flow.Tensor, *args: Any, **kwargs: Any) -> flow.Tensor:
        """OneFlow refuses `x.to(y)` for a global `y`. Once `wrap` has moved `x`, only the type is left to change."""
        like_global = args and isinstance(args[0], flow.Tensor) and args[0].is_global
        return convert(x, args[0].dtype) if like_global else convert(x, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(flow.Tensor, "to", to))
        for owner, names in (flow.Tensor, methods), (flow, f"{_BOTH} {_FUNCTIONS}".split()):
            for name in names:
                if hasattr(owner, name):
                    writes = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
                    stack.enter_context(replaced(owner, name, wrap(getattr(owner, name), writes)))
        stack.enter_context(replaced(flow.Tensor, "device", device))
        yield
