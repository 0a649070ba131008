"""OneFlow's optimizers with PyTorch's interface, and the private parts of them that LiBai needs.

In OneFlow 0.9.0 a parameter group is not a dict and has no "params" key, and an optimizer has neither `state` nor
`defaults`, so an optimizer that was written for PyTorch fails on its first line.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import oneflow as flow

Optimizer = flow.optim.Optimizer
# The option of a group that was added after the scheduler was built: [index of the group to follow, ratio of rates].
LR_FOLLOWS = "lr_follows"
# OneFlow counts steps under this key, in the same dict as the parameters' state.
_STEP = "step"
_USERS_STEP = "state.step"

# Points a tensor at other memory, of any SBP. The tensor keeps its identity and its gradient hooks. This is taken
# before any patch, since `data = ...` on a parameter of a compiled graph is made to copy instead.
rebind = flow.Tensor.data.__set__


class ParamGroup(dict):
    """A parameter group as a dict with the key "params". It also has the attributes that OneFlow's code reads."""

    restored = False  # whether a checkpoint has added this group

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        members = [given["params"]] if isinstance(given["params"], flow.Tensor) else list(given["params"])
        members = [p.to(flow.Tensor) if isinstance(p, flow.nn.graph.Proxy) else p for p in members]
        if strangers := [type(p).__name__ for p in members if not isinstance(p, flow.Tensor)]:
            raise ValueError(f"An optimizer's params must be tensors, not {strangers[0]}.")
        super().__init__({**copy.deepcopy(dict(defaults)), **given, "params": members})

    parameters = _parameters = property(lambda self: self["params"])
    options = _options = property(lambda self: self)
    _enable_clip_grad = property(lambda self: clips(self))


def clips(group: Mapping[str, Any]) -> bool:
    return "clip_grad_max_norm" in group and "clip_grad_norm_type" in group


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def state_table(optimizer: Any) -> dict[Any, Any]:
    """Each parameter's state, and OneFlow's count of steps. A wrapper that skips `Optimizer.__init__` has none."""
    return vars(optimizer).get("_state", {})


def steps_counted(optimizer: Any) -> int:
    """OneFlow's own optimizers count their steps. For most others this stays 0."""
    return state_table(optimizer).get(_STEP, 0)


def own_attributes(optimizer: Any) -> dict[str, Any]:
    """What an optimizer keeps on `self`, without the groups and the state table that every optimizer has."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("param_groups", "_state") and not isinstance(value, StateView)
    }


class StateView(MutableMapping):
    """`optimizer.state`: like PyTorch's defaultdict, over the table that OneFlow's optimizers use.

    It hides OneFlow's count of steps, and the empty entries that OneFlow's constructors make.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __getitem__(self, key: Any) -> Any:
        table = self._optimizer._state
        if _table_key(key) is _USERS_STEP:
            return table.get(_USERS_STEP, table[_STEP])
        return table.setdefault(key, {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._optimizer._state[_table_key(key)] = value

    def __delitem__(self, key: Any) -> None:
        self._optimizer._state[_table_key(key)] = {}  # OneFlow's optimizers expect every parameter's entry

    def __contains__(self, key: Any) -> bool:
        value = self._optimizer._state.get(_table_key(key), {})
        return not isinstance(value, dict) or bool(value)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __iter__(self) -> Iterator[Any]:
        keys = [key for key in self._optimizer._state if _table_key(key) is key]
        keys = [_STEP if isinstance(key, str) and key == _USERS_STEP else key for key in keys]
        return iter([key for key in keys if key in self])

    def __len__(self) -> int:
        return len(list(iter(self)))


def _table_key(key: Any) -> Any:
    return _USERS_STEP if isinstance(key, str) and key == _STEP else key


@contextlib.contextmanager
def intercepting_adam_updates(handler: Callable[..., None]) -> Iterator[None]:
    """Inside, Adam and AdamW call `handler(update, tensors, **options)` in place of `update(tensors, **options)`.

    They update one parameter at a time, and never pass the factor on the gradient that their kernel can take.
    """
    update = flow._C.dispatch_adam_update
    flow._C.dispatch_adam_update = lambda op, tensors, **options: handler(
        functools.partial(update, op), tensors, **options
    )
    try:
        yield
    finally:
        flow._C.dispatch_adam_update = update


def install() -> None:
    flow.optim.optimizer.ParamGroup = ParamGroup
    Optimizer._parse_input_parameters = _add_first_groups
    Optimizer.state_dict, Optimizer.load_state_dict = state_dict, load_state_dict
    for name, make in (
        ("state", StateView),
        ("defaults", lambda optimizer: vars(optimizer).get("_default_options", {})),
    ):
        attribute = functools.cached_property(make)  # unlike a property, it lets a subclass assign its own
        attribute.__set_name__(Optimizer, name)
        setattr(Optimizer, name, attribute)
    _take_pytorchs_keywords()
    _add_a_restored_group_once()
    _schedule_late_groups()
    _update_strided_tensors()


def is_strided(x: Any) -> bool:
    """Whether `x` is a view such as a transpose. OneFlow gives an op a copy of such an input, and drops that copy."""
    return isinstance(x, flow.Tensor) and x.is_local and not x.is_contiguous()


def _update_strided_tensors() -> None:
    """The optimizers' ops write to their inputs, so a strided weight or state would silently stay as it is."""

    def for_one(update: Callable[..., None]) -> Callable[..., None]:
        def call(op: Any, tensors: Sequence[flow.Tensor], *args: Any, **options: Any) -> None:
            if not any(map(is_strided, tensors)):
                return update(op, tensors, *args, **options)
            weight, gradient, *state = tensors
            with _contiguous_copies([weight, *state]) as (weight, *state):
                update(op, (weight, gradient, *state), *args, **options)

        return call

    def for_many(update: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **options: Any) -> None:
            with contextlib.ExitStack() as stack:
                for name in options.keys() & {"model", "momentum_buf", "m", "v"}:
                    options[name] = stack.enter_context(_contiguous_copies(options[name]))
                update(*args, **options)

        return call

    for kind in "sgd", "momentum", "adam", "rmsprop", "adagrad", "adadelta", "lamb":
        name = f"dispatch_{kind}_update"
        setattr(flow._C, name, for_one(getattr(flow._C, name)))
    for kind in "sgd", "momentum", "adam":  # with `fused=True`
        name = f"multi_tensor_{kind}_update"
        setattr(flow._C, name, for_many(getattr(flow._C, name)))


@contextlib.contextmanager
def _contiguous_copies(tensors: Sequence[flow.Tensor]) -> Iterator[list[flow.Tensor]]:
    """`tensors`, with a copy in place of each strided one. On leaving, the copies are written back."""
    copies = [x.detach().contiguous() if is_strided(x) else x for x in tensors]
    yield copies
    for x, updated in zip(tensors, copies, strict=True):
        if updated is not x:
            x.detach().copy_(updated)


def _take_pytorchs_keywords() -> None:
    construct = Optimizer.__init__

    def __init__(
        self: Any, parameters: Any = None, options: Any = None, *, params: Any = None, defaults: Any = None
    ) -> None:
        construct(self, params if parameters is None else parameters, defaults or options or {})

    Optimizer.__init__ = __init__


def _add_first_groups(optimizer: Any, params: Iterable[Any]) -> None:
    """Another optimizer's groups are shared and not copied, as in PyTorch, where wrappers rely on that."""
    if isinstance(params, flow.Tensor) or not isinstance(params, Iterable):
        raise TypeError(f"An optimizer takes an iterable of tensors or dicts, not a {type(params).__name__}.")
    items, defaults = list(params), optimizer._default_options
    for group in items if items and isinstance(items[0], dict) else [{"params": items}]:
        if isinstance(group, ParamGroup):
            group.update({**copy.deepcopy(defaults), **group})
        else:
            group = ParamGroup(group, defaults)
        optimizer.param_groups.append(group)


def _add_a_restored_group_once() -> None:
    """A hook that added a group before a checkpoint may add it again after resuming, where it is back already."""
    add = Optimizer.add_param_group

    @functools.wraps(add)
    def add_param_group(self: Any, param_group: dict[str, Any]) -> None:
        members = ParamGroup(param_group, {})["params"]
        restored = (group for group in self.param_groups if getattr(group, "restored", False))
        if not any(set(group["params"]) == set(members) for group in restored):
            add(self, {**param_group, "params": members})

    Optimizer.add_param_group = add_param_group


def _schedule_late_groups() -> None:
    """A scheduler knows only the groups that existed when it was built. Thawed parameters may bring new ones."""
    schedulers = flow.optim.lr_scheduler
    set_rates, reduce_rates = schedulers._LRScheduler.update_lrs, schedulers.ReduceLROnPlateau._reduce_lr

    def update_lrs(self: Any, lrs: Iterable[float]) -> None:
        rates = list(lrs)
        for group in self.optimizer.param_groups[len(rates) :]:
            leader, ratio = group.get(LR_FOLLOWS, (None, None))
            rates.append(group["lr"] if leader is None else rates[leader] * ratio)
        set_rates(self, rates)

    def _reduce_lr(self: Any, epoch: int) -> None:
        self.min_lrs += self.min_lrs[:1] * (len(self.optimizer.param_groups) - len(self.min_lrs))
        reduce_rates(self, epoch)

    schedulers._LRScheduler.update_lrs, schedulers.ReduceLROnPlateau._reduce_lr = update_lrs, _reduce_lr


def _members(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [member for group in groups for member in group["params"]]


def state_dict(self: Any) -> dict[str, Any]:
    """PyTorch's form, in which parameters are numbered. "_options" is where OneFlow's own form has the options."""
    numbers = {parameter: number for number, parameter in enumerate(_members(self.param_groups))}
    state = self.state if not isinstance(self.state, StateView) else self.state._optimizer._state
    return {
        "state": {numbers.get(key, key): value for key, value in state.items()},
        "param_groups": [
            {**group, "params": [numbers[p] for p in group["params"]], "_options": options_of(group)}
            for group in self.param_groups
        ],
    }


def load_state_dict(self: Any, state_dict: Mapping[str, Any]) -> None:
    """OneFlow's own fails on Python numbers in a parameter's state, and on tensors of another shape."""
    saved_groups = state_dict["param_groups"]
    sizes = [[len(group["params"]) for group in groups] for groups in (saved_groups, self.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"The state has groups of {sizes[0]} parameters, and the optimizer of {sizes[1]}.")
    parameters = dict(zip(_members(saved_groups), _members(self.param_groups), strict=True))
    state = {}
    for key, value in state_dict["state"].items():
        state[parameters.get(key, key)] = (
            _placed_beside(parameters[key], value) if key in parameters else value
        )
    table = self.state if not isinstance(self.state, StateView) else self.state._optimizer._state
    table.clear()
    if isinstance(self.state, StateView):
        table.update({_STEP: 0, **{parameter: {} for parameter in parameters.values()}})
    table.update(state)
    for group, saved in zip(self.param_groups, saved_groups, strict=True):
        options = {**saved.get("_options", {}), **saved}
        group.update(
            {k: v for k, v in options.items() if k not in ("params", "_options", "_enable_clip_grad")}
        )


def _placed_beside(parameter: flow.Tensor, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _placed_beside(parameter, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_placed_beside(parameter, item) for item in value)
    if not isinstance(value, flow.Tensor) or value.is_global != parameter.is_global:
        return value
    if value.is_local:
        return value.to(parameter.device)
    if value.placement == parameter.placement:
        return value
    whole = value.to_global(sbp=[flow.sbp.broadcast] * len(value.sbp))
    sbp = parameter.sbp if value.shape == parameter.shape else [flow.sbp.broadcast] * len(parameter.sbp)
    return whole.to_global(placement=parameter.placement, sbp=sbp)
