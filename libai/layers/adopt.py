"""Give plain `oneflow.nn` layers and local parameters a place in the layout."""

import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from libai import parallel
from libai.layers.dropout import Dropout
from libai.runtime import flow, nn, patches, private

_on_their_stage: weakref.WeakSet = weakref.WeakSet()  # a model may be adopted more than once


def map_tensors(function: Callable[[flow.Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, through tuples, lists and dicts."""
    if isinstance(value, flow.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """Make `module(*args, **kwargs)` call `around(forward, args, kwargs)`. A hook would not see the keywords."""
    inner = module.forward.__func__

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(types.MethodType(inner, self), args, kwargs)

    module.forward = types.MethodType(forward, module)


def runs_as(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `module` runs just `kind.forward`, and no code of a user's, so that a fused path may do."""
    origin = module.to(nn.Module) if isinstance(module, nn.graph.Proxy) else module
    return not private.has_forward_hooks(origin) and getattr(origin.forward, "__func__", None) is kind.forward


def users_parts(model: nn.Module) -> list[str]:
    """The names of the modules that run a user's code: by their class, a replaced `forward`, or a hook."""

    def is_users(module: nn.Module) -> bool:
        homes = type(module).__module__, getattr(module.forward, "__module__", None) or ""
        return private.has_forward_hooks(module) or not all(
            x.startswith(("libai.", "oneflow.")) for x in homes
        )

    return [name or type(model).__name__ for name, module in model.named_modules() if is_users(module)]


def moved(value: Any, placement: Any) -> Any:
    """The global tensors in `value`, on `placement`."""
    return map_tensors(lambda x: x.to_global(placement=placement) if x.is_global else x, value)


def adopt(model: nn.Module, layer_idx: int = 0) -> nn.Module:
    """Place what is still local on the stage of the nearest `layer_idx` above or before it.

    `nn.Dropout` becomes ours, so that its masks do not depend on the layout either.
    """
    placed: dict[flow.Tensor, flow.Tensor] = {}  # tied parameters stay tied

    def visit(module: nn.Module, layer_idx: int) -> int:
        if type(module) is nn.Dropout:
            module.__class__ = Dropout
        if isinstance(own := getattr(module, "layer_idx", None), int):
            layer_idx = own
        placement, was_local = parallel.get_layer_placement(layer_idx), False
        for tensors in private.parameter_table(module), private.buffer_table(module):
            for name, tensor in tensors.items():
                if tensor is None or tensor.is_global:
                    continue
                if tensor not in placed:
                    whole = tensor.detach().to_global(placement=placement, sbp=parallel.sbp())
                    is_parameter = isinstance(tensor, nn.Parameter)
                    placed[tensor] = nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
                    for hook in patches.parameter_hooks.pop(tensor, ()):
                        placed[tensor].register_hook(hook)
                tensors[name], was_local = placed[tensor], True
        if parallel.get_mesh().num_stages > 1 and module not in _on_their_stage:
            _keep_on_stage(module, layer_idx, is_plain_layer=was_local and not private.child_table(module))
        for child in module.children():
            layer_idx = visit(child, layer_idx)
        return layer_idx

    visit(model, layer_idx)
    return model


def _keep_on_stage(module: nn.Module, layer_idx: int, is_plain_layer: bool) -> None:
    """Bring a module that does not know about stages its inputs, and any weights that another stage owns."""
    placement, is_numbered = (
        parallel.get_layer_placement(layer_idx),
        isinstance(getattr(module, "layer_idx", None), int),
    )
    is_leaf = not private.child_table(module)
    own = private.parameter_table(module).items() if is_leaf and (is_numbered or is_plain_layer) else ()
    borrowed = [name for name, p in own if p is not None and p.placement != placement]
    is_users_block = is_numbered and not type(module).__module__.startswith("libai.")
    if not (is_plain_layer or borrowed or is_users_block) or not inspect.ismethod(module.forward):
        return

    def to_this_stage(x: flow.Tensor) -> flow.Tensor:
        # A block's masks and labels stay as they are: `token_mean` knows the batch's fields by identity.
        needed = x.is_global and (is_leaf and not is_users_block or x.requires_grad)
        return x.to_global(placement=parallel.get_layer_placement(layer_idx)) if needed else x

    def on_stage(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors(to_this_stage, (args, kwargs))
        # An entry of `__dict__` hides the parameter of that name.
        here = parallel.get_layer_placement(layer_idx)
        vars(module).update({name: getattr(module, name).to_global(placement=here) for name in borrowed})
        try:
            return forward(*args, **kwargs)
        finally:
            for name in borrowed:
                del vars(module)[name]

    wrap_forward(module, on_stage)
    _on_their_stage.add(module)
