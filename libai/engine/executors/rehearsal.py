"""Find out whether a user's block can be recomputed, by a forward pass that leaves no trace.

Recomputation runs a block first without gradients, and later again on copies of its own attributes and buffers.
That is wrong for a block that changes anything else: a counter elsewhere would advance twice, and a tensor that
it leaves in a global list, as a hook that collects features does, would have no gradient.
"""

from collections.abc import Callable
from typing import Any

from libai import parallel
from libai.engine.executors.python_state import GENERATORS, PythonState
from libai.errors import Untraceable
from libai.layers.adopt import map_tensors
from libai.layers.module_tensors import EarlierState, copied_parts, tensors_in
from libai.layers.own_draws import drawing_by_sample
from libai.layers.step import step_context
from libai.runtime import flow, nn
from libai.runtime.guards import refusing_writes
from libai.utils.user_code import users_line


def obstacle_to_recomputing(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> str:
    """Why `forward(*args, **kwargs)` must not run twice, or nothing. Every rank calls this and gets one answer."""
    args, kwargs = map_tensors(lambda x: x.detach(), (args, kwargs))
    lasting, obstacle = {*block.parameters(), *tensors_in((args, kwargs))}, ""
    try:
        with EarlierState(block.modules()).brought_back():
            copies = [part for module in block.modules() for part in copied_parts(module)]
            subjects = {type(block).__name__: block, "its arguments": args, "its keywords": kwargs}
            with (
                flow.no_grad(),
                drawing_by_sample(step_context().replay()),
                PythonState(subjects, ignored=[*copies, *GENERATORS.values()]).watching(),
                refusing_writes(lasting),
            ):
                forward(*args, **kwargs)
    except (
        Exception,
        Untraceable,
    ) as error:  # if the block itself is at fault, the real pass raises it again
        obstacle = str(error) if isinstance(error, Untraceable) else "it fails without gradients"
        if line := users_line(error):
            obstacle += f", at {line}"
    return next(filter(None, parallel.all_gather_py_object(obstacle)), "")
