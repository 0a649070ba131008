"""Attributes of a model that change while it trains, such as a counter or an annealed weight, for its checkpoints.

A `state_dict` has only parameters and persistent buffers, so without these a resumed run would differ from an
unbroken one. Tensors count too, since a cached table is of no use without the length that it was made for.
"""

import copy
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from libai import parallel
from libai.checkpoint import tree
from libai.checkpoint.manifest import DTYPES
from libai.layers.adopt import map_tensors
from libai.layers.module_tensors import tensors_in
from libai.runtime import flow, nn, private
from libai.utils.user_code import is_users_module

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_MOST_ITEMS = 10_000  # a longer list is a table or a log, and would weigh on every checkpoint
_MOST_TENSORS = 16  # in one attribute, for the same reason
_MOST_ELEMENTS = (
    2**20
)  # a larger tensor that `forward` has made is probably an activation, kept to be looked at
_GLOBAL = "$global"  # a global tensor is stored as {_GLOBAL: its whole value}, so that any layout can take it


class ModelAttributes:
    """Notes the attributes of a newly built `model`. Its state is those that differ from then.

    Followed are numbers, text, arrays and tensors without gradients, and collections of them. They may be
    attributes of a module, or of a user's object that a module holds, such as a dataclass.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = {
            (path, name): _frozen(value)
            for path, owner in self._owners()
            for name, value in _attributes(owner).items()
        }

    def _owners(self) -> Iterator[tuple[str, Any]]:
        for path, module in self._model.named_modules():
            yield path, module
            for name, value in vars(module).items():
                is_record = _is_users(value) or isinstance(value, types.SimpleNamespace)
                if is_record and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
                    yield f"{path}.{name}".lstrip("."), value

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        state = {}
        for path, owner in self._owners():
            for name, value in self._changed(path, owner).items():
                state[f"{path}.{name}".lstrip(".")] = _stored(value)
        return state

    def _changed(self, path: str, owner: Any) -> dict[str, Any]:
        changed, large = {}, {}
        for name, value in _attributes(owner).items():
            initial, tensors = self._initial.get((path, name)), tensors_in(value)
            if _loses_its_type(value) and not isinstance(initial, dict):
                continue  # a newly built model has no such dict to fill
            if tensors and not isinstance(initial, np.ndarray):  # `forward` or a hook has made them
                if not _is_users(owner):
                    continue  # a stock layer makes its own again
                if sum(x.numel() for x in tensors) > _MOST_ELEMENTS and not initial:
                    large[name] = value
                    continue
            if not _equal(_frozen(value), initial):
                changed[name] = value
        # A number beside a large tensor may say that the tensor is there, as the length of a cache does.
        return {**changed, **large} if changed.keys() - {"training"} else changed

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        owners = dict(self._owners())
        for key, stored in state.items():
            path, _, name = key.rpartition(".")
            if (owner := owners.get(path)) is None:
                continue  # the model has been edited, which loading its weights reports
            present = getattr(owner, name, None)
            beside = [present, *(owner.parameters() if isinstance(owner, nn.Module) else ())]
            placements = (x.placement for x in tensors_in(beside) if x.is_global)
            value = _restored(stored, next(placements, parallel.get_stage_placement(0)))
            if not _refill(present, value):
                setattr(owner, name, value)


def _refill(present: Any, value: Any) -> bool:
    """Put `value`'s items into `present`, which a hook may hold too. False if it is another kind of thing."""
    is_alike = type(present) is type(value) or (isinstance(present, dict) and type(value) is dict)
    if not is_alike or not isinstance(value, dict | set | list | deque):
        return False
    if isinstance(value, deque) and value.maxlen != present.maxlen:
        return False
    present.clear()
    (present.extend if isinstance(value, list | deque) else present.update)(value)
    return True


def _loses_its_type(value: Any) -> bool:
    """Whether `value` would come back from a checkpoint as a plain dict, though it is more than that."""
    return isinstance(value, dict) and type(value) is not dict and not tree.default_of(value)


def _is_users(value: Any) -> bool:
    return is_users_module(type(value).__module__)


def _attributes(owner: Any) -> dict[str, Any]:
    found = {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}
    if isinstance(owner, nn.Module) and _is_users(owner):
        found.update(private.unsaved_buffers(owner))
    return {name: x for name, x in found.items() if _is_state(x) and len(tensors_in(x)) <= _MOST_TENSORS}


def _is_state(value: Any, depth: int = 3) -> bool:
    if isinstance(value, flow.Tensor):
        return not value.requires_grad and not isinstance(value, nn.Parameter)
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_ITEMS and value.dtype in DTYPES.values()
    if type(value) in (deque, set):
        return len(value) <= _MOST_ITEMS and all(map(_is_scalar, value))
    if type(value) in (list, tuple, dict, Counter, OrderedDict, defaultdict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        fit = (_is_state(item, depth - 1) and not _loses_its_type(item) for item in items)
        return depth > 0 and len(value) <= _MOST_ITEMS and all(fit)
    return value is None or _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | str) and type(value).__module__ in ("builtins", "numpy")


def _frozen(value: Any) -> Any:
    return copy.deepcopy(map_tensors(parallel.tton, value))


def _equal(new: Any, old: Any) -> bool:
    if isinstance(new, np.ndarray) or isinstance(old, np.ndarray):
        return type(new) is type(old) and np.array_equal(new, old)
    if type(new) is type(old) is dict:
        return _equal(list(new.items()), list(old.items()))
    if type(new) in (list, tuple):
        return type(new) is type(old) and len(new) == len(old) and all(map(_equal, new, old))
    return bool(new == old)


def _stored(value: Any) -> Any:
    if isinstance(value, flow.Tensor):
        whole = flow.tensor(parallel.tton(value), dtype=value.dtype)
        return {_GLOBAL: whole} if value.is_global else whole
    return _map_items(_stored, value)


def _restored(value: Any, placement: Any) -> Any:
    if type(value) is dict and _GLOBAL in value:
        return value[_GLOBAL].to_global(placement=placement, sbp=[flow.sbp.broadcast] * placement.ranks.ndim)
    return _map_items(lambda item: _restored(item, placement), value)


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a collection, with `function` applied to what may hold tensors. A dict keeps its default."""
    if isinstance(value, dict):
        return tree.with_default({key: function(item) for key, item in value.items()}, tree.default_of(value))
    if type(value) in (deque, set):
        return value.copy()
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
