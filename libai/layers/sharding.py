"""Where parameters and activations lie. Every change of SBP that the layers make is made here."""

import math
from collections.abc import Sequence
from typing import Any

from libai.layers.initializers import InitMethod, initialize
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from libai.utils.memory import require_memory
from libai.utils.shards import count_held, element_size, split_axis

WHOLE = flow.sbp.broadcast
_WORTH_CHECKING = 2**20  # elements


def require_room(shape: Sequence[int], elements_on_host: int, dtype: Any = flow.float32) -> None:
    """Refuse a parameter that will not fit, where OneFlow would abort."""
    size = elements_on_host * element_size(dtype)
    require_memory({f"a parameter of shape {tuple(shape)}": size}, "Building this model")


def create_parameter(
    shape: Sequence[int],
    init: InitMethod | float,
    layer_idx: int,
    tensor_sbp: Any = WHOLE,
    dtype: Any = flow.float32,
) -> nn.Parameter:
    """A parameter on its layer's stage, of which a rank never holds more than its own shard."""
    stored_split = dist.get_dist_util().zero_stage == 3
    sbp = dist.get_zero_sbp(shape, tensor_sbp) if stored_split else dist.get_nd_sbp([WHOLE, tensor_sbp])
    where = dict(dtype=dtype, placement=dist.get_layer_placement(layer_idx), sbp=sbp)
    if dist.get_dist_util().device_type == "cpu" and math.prod(shape) >= _WORTH_CHECKING:
        elements = sum(count_held(shape, where["placement"], sbp, rank) for rank in dist.ranks_on_this_host())
        require_room(shape, elements, dtype)
    if callable(init):
        return nn.Parameter(initialize(flow.empty(tuple(shape), **where), init))
    return nn.Parameter(flow.full(tuple(shape), init, **where))


def _unsplit() -> bool:
    """Whether each stage is one rank. Reading an SBP costs as much as a small op, so generation asks this first."""
    mesh = dist.get_dist_util()
    return mesh.data_parallel_size == mesh.tensor_parallel_size == 1


def gather_weight(weight: flow.Tensor, tensor_sbp: Any = WHOLE) -> flow.Tensor:
    """`weight` as computation wants it, which under ZeRO 3 is not as it is stored."""
    if _unsplit():
        return weight
    sbp = dist.get_nd_sbp([WHOLE, tensor_sbp])
    return weight if dist.same_sbp(weight.sbp, sbp) else weight.to_global(sbp=sbp, grad_sbp=weight.sbp)


def to_stage(x: flow.Tensor, layer_idx: int) -> flow.Tensor:
    """Move to a layer's stage. The pipeline runner cuts the forward pass at these calls."""
    placement = dist.get_layer_placement(layer_idx)
    if dist.get_dist_util().num_stages == 1 and x.placement == placement:
        return x
    return x.to_global(placement=placement)


def _leading(sbp: Any, x: flow.Tensor, num_axes: int = 1) -> Any:
    """`sbp` if it splits an axis before x's last `num_axes`, else broadcast."""
    axis = split_axis(sbp)
    return sbp if axis is not None and axis < x.ndim - num_axes else WHOLE


def _reshard(x: flow.Tensor, data_sbp: Any, tensor_sbp: Any) -> flow.Tensor:
    sbp = dist.get_nd_sbp([data_sbp, tensor_sbp])
    return x if dist.same_sbp(x.sbp, sbp) else x.to_global(sbp=sbp)


def whole_features(x: flow.Tensor, num_axes: int = 1) -> flow.Tensor:
    """Keep splits of rows and positions, but give each rank all of the last axes."""
    if _unsplit():
        return x
    data_sbp, tensor_sbp = dist.get_axis_sbp(x)
    return _reshard(x, _leading(data_sbp, x, num_axes), _leading(tensor_sbp, x, num_axes))


def split_features(x: flow.Tensor) -> flow.Tensor:
    """Give each tensor rank its part of the last axis."""
    if _unsplit():
        return x
    return _reshard(x, _leading(dist.get_axis_sbp(x)[0], x), flow.sbp.split(x.ndim - 1))


def replicate(x: flow.Tensor) -> flow.Tensor:
    """Give every tensor rank all of `x`, for work that each repeats. The gradient returns split as `x` is."""
    if dist.get_tensor_parallel_size() == 1:
        return x
    axes = [WHOLE if split_axis(sbp) is None else sbp for sbp in dist.get_axis_sbp(x)]
    return x.to_global(sbp=dist.get_nd_sbp([axes[0], WHOLE]), grad_sbp=dist.get_nd_sbp(axes))


def enter_tensor_parallel(x: flow.Tensor) -> flow.Tensor:
    """Give every tensor rank all of `x`; on the way back, sum their gradients."""
    if dist.get_tensor_parallel_size() == 1:
        return whole_features(x)
    data_sbp, tensor_sbp = dist.get_axis_sbp(x)
    data_sbp = _leading(data_sbp, x)
    grad_sbp = dist.get_nd_sbp([data_sbp, _leading(tensor_sbp, x)])
    return x.to_global(sbp=dist.get_nd_sbp([data_sbp, WHOLE]), grad_sbp=grad_sbp)


def leave_tensor_parallel(x: flow.Tensor) -> flow.Tensor:
    """Sum the tensor ranks' partial results. With sequence parallelism each keeps only its positions."""
    mesh = dist.get_dist_util()
    if mesh.tensor_parallel_size == 1:
        return whole_features(x)
    data_sbp = _leading(dist.get_axis_sbp(x)[0], x)
    by_position = mesh.sequence_parallel and x.ndim == 3 and x.shape[1] >= mesh.tensor_parallel_size
    sbp = dist.get_nd_sbp([data_sbp, flow.sbp.split(1) if by_position else WHOLE])
    return x.to_global(sbp=sbp, grad_sbp=dist.get_nd_sbp([data_sbp, WHOLE]))
