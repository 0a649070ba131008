"""In-place writes through a slice or view of a global tensor.

In PyTorch, `x[:, :6].mul_(0)` changes `x`. A slice of a global tensor is a copy, because its elements may lie on other
ranks, so in OneFlow that write is silently lost. Here every view that a user's code takes is remembered with its
base, and `in_place.py` calls `writing_to` around each in-place op, which copies the result back into the base.
"""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import CO_VARARGS
from typing import Any

import numpy as np
import oneflow as flow
from oneflow import Tensor

from libai.errors import ModelError, Untraceable
from libai.runtime.missing_ops import overwrite
from libai.runtime.private import identity, outside_the_trace
from libai.runtime.split_ops import whole

# PyTorch makes a view for the first of these always, and for the second only if the input is contiguous.
_RESHAPES, _RESHAPES_IF_CONTIGUOUS = "view view_as squeeze unsqueeze", "reshape reshape_as flatten contiguous"
_OTHER_VIEWS = (
    "__getitem__ transpose t permute swapaxes swapdims movedim narrow select chunk split unbind diagonal"
)


@dataclass(slots=True, eq=False)
class _Link:
    """`view` is output number `output` (None if there is only one) of `op(base, *args, **kwargs)`."""

    view: Tensor
    base: Tensor
    name: str
    op: Callable[..., Any]
    args: tuple
    kwargs: dict
    output: int | None
    stale: bool = False  # the base was written to after the view was taken

    @property
    def reshapes(self) -> bool:
        return self.name in f"{_RESHAPES} {_RESHAPES_IF_CONTIGUOUS} detach data".split()

    def take(self, base: Tensor) -> Tensor:
        if self.reshapes:
            return base.reshape(self.view.shape)
        result = self.op(base, *self.args, **self.kwargs)
        return result if self.output is None else result[self.output]


# By the view's id. A tensor takes no attributes and no weak references, so its reference count tells when it is dead.
links: dict[int, _Link] = {}
_swept_size = 0
_copying = False


def install() -> None:
    for name in f"{_RESHAPES} {_RESHAPES_IF_CONTIGUOUS} {_OTHER_VIEWS} detach".split():
        for owner in flow, Tensor:
            if hasattr(owner, name):
                setattr(owner, name, _remembering(name, getattr(owner, name)))
    Tensor.T = property(_remembering("T", Tensor.T.fget))
    data = Tensor.data
    Tensor.data = property(_remembering("data", data.__get__), data.__set__)
    flow.clone = Tensor.clone = _cloning_in_graphs(Tensor.clone)
    atexit.register(links.clear)


def _cloning_in_graphs(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In a graph, `x.clone()` is `x` itself, so a write to the clone would change `x`."""

    @functools.wraps(op)
    def clone(input: Tensor, **kwargs: Any) -> Tensor:
        return identity(input) if input.is_lazy else op(input, **kwargs)

    return clone


def _remembering(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    only_of_views = name in (
        "detach",
        "data",
        "contiguous",
    )  # of any other eager tensor, these do share its memory

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        base = args[0] if args else kwargs.get("input")
        if not (isinstance(base, Tensor) and base.is_global):
            return result
        if only_of_views and id(base) not in links and (result is base or not base.is_lazy):
            return result
        if links:
            forget_dead_views()
        if not _is_users_call():
            return result
        if name == "__getitem__" and not _is_basic(args[1]):
            return result
        if result is base and name in _RESHAPES_IF_CONTIGUOUS.split() and id(base) in links:
            result = base.clone()  # for PyTorch the base may not be contiguous, and then this is a copy
        rest = args[1:], {key: value for key, value in kwargs.items() if key != "input"}
        for output, view in [(None, result)] if isinstance(result, Tensor) else enumerate(result):
            if view is not base:
                links[id(view)] = _Link(view, base, name, op, *rest, output)
        return result

    return call


def _is_users_call() -> bool:
    """LiBai's and OneFlow's own code never writes through a view, and remembering one keeps its base in memory."""
    frame = sys._getframe(2)
    while (module := frame.f_globals.get("__name__", "")).startswith("libai."):
        # Patches and other wrappers only pass a call on, so it is their caller that counts.
        if not (frame.f_back and (module.startswith("libai.runtime.") or frame.f_code.co_flags & CO_VARARGS)):
            return False
        frame = frame.f_back
    return not _copying and not module.startswith("oneflow.")


def _is_basic(index: Any) -> bool:
    """An index with lists or tensors gives a copy in PyTorch too. A scalar tensor counts as a number."""
    return all(
        part.ndim == 0 and part.dtype != flow.bool
        if isinstance(part, Tensor)
        else part is None
        or part is ...
        or (isinstance(part, int | np.integer | slice) and not isinstance(part, bool))
        for part in (index if isinstance(index, tuple) else [index])
    )


def forget_dead_views() -> None:
    """Drop the views that nothing else refers to. With many alive, only each time that their number has doubled."""
    global _swept_size
    if len(links) > 64 and len(links) < 2 * _swept_size:
        _swept_size -= 1
        return
    for key in reversed(list(links)):  # newest first, since dropping a view may free its base
        if sys.getrefcount(links[key].view) == 2:  # the link's reference, and this call's
            del links[key]
    _swept_size = len(links)


@contextlib.contextmanager
def writing_to(target: Tensor) -> Iterator[None]:
    """Surround an in-place op with this, and its write reaches the tensors that `target` is a view of."""
    if _copying:
        yield
        return
    forget_dead_views()
    chain, tensor = [], target
    while (link := links.get(id(tensor))) and _shares_memory(link):
        chain.append(link)
        tensor = link.base
    while chain and _is_temporary(chain[-1], extra=chain[-1].base is tensor):
        tensor = chain.pop().view
    if chain and flow.is_grad_enabled() and tensor.is_leaf and tensor.requires_grad and not _detaches(chain):
        raise ModelError(
            "This writes in place to a slice or view of a parameter. To change the parameter, do so inside "
            "`with flow.no_grad():`. To leave it alone, write `y = y + z` in place of `y += z`."
        )
    if target.is_lazy and _detaches(chain):
        raise Untraceable(
            "it writes in place to a detached tensor, which in a graph does not share its memory"
        )
    with _copying_values():
        for link in reversed(chain):
            if link.stale:
                _refresh(link)
        yield
        for position, link in enumerate(chain):
            with flow.no_grad() if _detaches(chain[: position + 1]) else contextlib.nullcontext():
                _write_back(link)
        changed = {id(tensor), *(id(link.view) for link in chain)}
        for link in list(links.values()):  # oldest first, so a base comes before its views
            if id(link.base) in changed and id(link.view) not in changed and _shares_memory(link):
                changed.add(id(link.view))
                link.stale = True
                # While autograd records, the backward pass may still need the view's old values.
                if not flow.is_grad_enabled() and not link.view.is_lazy:
                    _refresh(link)


@contextlib.contextmanager
def _copying_values() -> Iterator[None]:
    global _copying
    _copying = True
    try:
        yield
    finally:
        _copying = False


def _detaches(chain: list[_Link]) -> bool:
    return any(link.name in ("detach", "data") for link in chain)


def _is_temporary(link: _Link, extra: int) -> bool:
    """Whether nobody can read the base any more, as in `(a @ b).view(...)`. The caller holds `extra` references."""
    if link.base.is_leaf:  # it may share its memory, as `p.data` and `p.grad` do
        return False
    from_the_same_call = sum(
        other.base is link.base and other.kwargs is link.kwargs for other in links.values()
    )
    return sys.getrefcount(link.base) == 1 + extra + from_the_same_call


def _shares_memory(link: _Link) -> bool:
    """Whether PyTorch would have made a view here, and not a copy."""
    if link.name not in _RESHAPES_IF_CONTIGUOUS.split() or id(link.base) not in links:
        return True
    chain = [links[id(link.base)]]
    while (earlier := links.get(id(chain[-1].base))) and _shares_memory(earlier):
        chain.append(earlier)
    return not _shares_memory(chain[0]) or bool((np.diff(_positions(chain)) == 1).all())


def _positions(chain: list[_Link]) -> np.ndarray:
    """Where each element of the first link's view lies in the last link's flattened base."""
    with outside_the_trace():
        root = chain[-1].base
        positions = flow.from_numpy(np.arange(root.numel()).reshape(tuple(root.shape)))
        for link in reversed(chain):
            positions = link.take(positions)
        return positions.numpy().ravel().copy()


def _refresh(link: _Link) -> None:
    with flow.no_grad() if _detaches([link]) else contextlib.nullcontext():
        overwrite(link.view, link.take(link.base))
    link.stale = False


def _write_back(link: _Link) -> None:
    base, view = link.base, link.view
    if link.name == "__getitem__":
        base[link.args[0]] = view
    elif link.reshapes:
        overwrite(base, view.reshape(base.shape))
    else:
        with outside_the_trace():
            where = dict(placement=base.placement, sbp=[flow.sbp.broadcast] * len(base.sbp))
            positions = flow.tensor(_positions([link]), **where)
        updated = flow.scatter(whole(base).flatten(), 0, positions, whole(view).flatten())
        overwrite(base, updated.reshape(base.shape))
