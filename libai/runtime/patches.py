"""Every change that LiBai makes to OneFlow's Python, each with its reason. `install` applies the lasting ones."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import oneflow as flow

from libai.runtime import cuda_ops, missing_ops, norms, optimizers

# Functions that run before every optimizer's `step`, and may refuse it by raising.
step_guards: set[Callable[[], None]] = set()


def install() -> None:
    """Called once, when `libai.runtime` has imported OneFlow."""
    _seed_cuda_only_with_a_gpu()
    cuda_ops.install()
    norms.install()
    missing_ops.install()
    optimizers.install()
    _guard_optimizer_steps()
    _leave_adding_a_tuple_to_the_tuple()


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """A patch that lasts for one `with` block."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _seed_cuda_only_with_a_gpu() -> None:
    """Training scripts seed CUDA whatever the device. Without a GPU, OneFlow's own functions abort the process."""

    def guarded(seed_gpu: Callable[[int], None]) -> Callable[[int], None]:
        return lambda seed: seed_gpu(seed) if flow.cuda.is_available() else None

    flow.cuda.manual_seed = guarded(flow.cuda.manual_seed)
    flow.cuda.manual_seed_all = guarded(flow.cuda.manual_seed_all)


def _guard_optimizer_steps() -> None:
    """OneFlow's optimizers have no step hook, so the constructor that they all share adds `step_guards`."""
    construct = flow.optim.Optimizer.__init__

    @functools.wraps(construct)
    def guarded_construct(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        step = optimizer.step

        def guarded_step(*args: Any, **kwargs: Any) -> Any:
            for guard in step_guards:
                guard()
            return step(*args, **kwargs)

        optimizer.step = guarded_step

    flow.optim.Optimizer.__init__ = guarded_construct


def _leave_adding_a_tuple_to_the_tuple() -> None:
    """OneFlow crashes on `tensor + tuple`, which a LoRA wrapper does to a linear layer's pair (product, bias).

    After this patch Python asks the tuple to do the addition, and raises a TypeError if it cannot.
    """

    def declining(add: Callable[[flow.Tensor, Any], Any]) -> Callable[[flow.Tensor, Any], Any]:
        return lambda tensor, other: NotImplemented if isinstance(other, tuple) else add(tensor, other)

    flow.Tensor.__add__ = declining(flow.Tensor.__add__)
    flow.Tensor.__iadd__ = declining(flow.Tensor.__iadd__)


@contextlib.contextmanager
def wrapping_random_fills(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Inside, each in-place random fill is `wrap(fill)`. OneFlow's own draw other values when a tensor is split."""
    with contextlib.ExitStack() as stack:
        for owner in flow.nn.init, flow.Tensor:
            for name in "normal_", "uniform_":  # the Xavier and Kaiming fills end in one of these
                stack.enter_context(replaced(owner, name, wrap(getattr(owner, name))))
        yield
