"""The process's layout, as OneFlow placements and SBP signatures, and small exchanges between ranks."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from omegaconf import DictConfig, open_dict

from libai.errors import ConfigError
from libai.runtime import flow
from libai.utils import shards
from libai.utils.mesh import Mesh, assign_layers, parallel_sizes, positive_int

_mesh: Mesh | None = None
# One object per stage: the pipeline runner tells stages on the same ranks apart by identity.
_placements: dict[tuple[int, str], Any] = {}


def has_cuda() -> bool:
    return flow.cuda.is_available()


def _device(device_type: str | None) -> str:
    if device_type not in (None, "cpu", "cuda"):
        raise ConfigError(f"The device type must be cpu or cuda (or null, to find it), not {device_type!r}.")
    return "cuda" if device_type != "cpu" and has_cuda() else "cpu"


def build_mesh(cfg: Any, *, zero_stage: int = 0, stage_owners: Sequence[int] | None = None) -> Mesh:
    """Check `train.dist` against the ranks of this run, without changing anything."""
    data, tensor, pipeline = parallel_sizes(cfg, get_world_size())
    owners = tuple(range(pipeline) if stage_owners is None else stage_owners)
    return Mesh(
        data_parallel_size=data,
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        sequence_parallel=bool(cfg.get("sequence_parallel")) and tensor > 1,
        zero_stage=zero_stage if data > 1 else 0,
        pipeline_schedule=cfg.get("pipeline_schedule") or "1f1b",
        schedule_is_configured=cfg.get("pipeline_schedule") is not None,
        pipeline_chunks=positive_int(cfg.get("pipeline_chunks"), "train.dist.pipeline_chunks", default=2),
        stage_owners=owners,
        layer_stages=assign_layers(cfg, owners),
        num_nodes=get_num_nodes(),
        device_type=_device(cfg.get("device_type")),
    )


def set_mesh(mesh: Mesh) -> None:
    """Layers built from now on follow `mesh`."""
    global _mesh
    if mesh != _mesh:
        _mesh = mesh
        _placements.clear()


def describe_mesh(mesh: Mesh, cfg: Any) -> None:
    """Write the resolved layout into `train.dist`, where users' code reads it."""
    resolved: dict[str, Any] = dict(
        data_parallel_size=mesh.data_parallel_size,
        num_nodes=mesh.num_nodes,
        num_gpus_per_node=mesh.num_gpus_per_node,
    )
    if mesh.layer_stages:
        automatic = assign_layers(dict(pipeline_num_layers=len(mesh.layer_stages)), mesh.stage_owners)
        resolved.update(
            auto_pipeline_stage_id=list(automatic), actual_pipeline_stage_id=list(mesh.layer_stages)
        )
    with open_dict(cfg if isinstance(cfg, DictConfig) else DictConfig({})):
        cfg.update(resolved)


def setup_dist_util(cfg: Any, *, zero_stage: int = 0, stage_owners: Sequence[int] | None = None) -> None:
    """Make `cfg` (the keys of `train.dist`) the layout of this process, and fill in what was derived."""
    mesh = build_mesh(cfg, zero_stage=zero_stage, stage_owners=stage_owners)
    set_mesh(mesh)
    describe_mesh(mesh, cfg)


def get_dist_util() -> Mesh:
    """The layout in force. If none was set up, all ranks are data parallel."""
    if _mesh is None:
        set_mesh(build_mesh({}))
    assert _mesh is not None
    return _mesh


def set_device_type(device_type: str) -> None:
    set_mesh(replace(get_dist_util(), device_type=_device(device_type)))


def get_stage_placement(stage: int, device_type: str | None = None) -> Any:
    mesh = get_dist_util()
    key = stage, mesh.device_type if device_type is None else _device(device_type)
    if key not in _placements:
        _placements[key] = flow.placement(key[1], mesh.stage_ranks(stage))
    return _placements[key]


def get_layer_placement(layer_idx: int, device_type: str | None = None) -> Any:
    """The ranks of that layer's stage; -1 is the last layer."""
    return get_stage_placement(get_dist_util().get_layer_stage_id(layer_idx), device_type)


def get_nd_sbp(sbp_list: Sequence[Any]) -> list:
    """From [data axis, tensor axis], the entries for the axes that the layout has."""
    if len(sbp_list) != 2:
        raise ValueError(f"get_nd_sbp takes [data sbp, tensor sbp], not {sbp_list!r}.")
    mesh = get_dist_util()
    sizes = mesh.data_parallel_size, mesh.tensor_parallel_size
    return [sbp for sbp, size in zip(sbp_list, sizes, strict=True) if size > 1] or [flow.sbp.broadcast]


def get_axis_sbp(tensor: flow.Tensor) -> tuple[Any, Any]:
    """The inverse of `get_nd_sbp`: a tensor's SBP on the data axis and on the tensor axis."""
    mesh, sbp = get_dist_util(), tensor.sbp
    return (
        sbp[0] if mesh.data_parallel_size > 1 else flow.sbp.broadcast,
        sbp[-1] if mesh.tensor_parallel_size > 1 else flow.sbp.broadcast,
    )


def get_hidden_sbp() -> list:
    return get_nd_sbp([flow.sbp.split(0), flow.sbp.broadcast])


def get_broadcast_sbp() -> list:
    return get_nd_sbp([flow.sbp.broadcast, flow.sbp.broadcast])


def get_zero_sbp(shape: Sequence[int], tensor_sbp: Any) -> list:
    """How ZeRO stores a parameter's data: split among the data ranks, on an axis that is not split already.

    Vectors stay whole: they are a negligible share of a model, and each would cost a collective.
    """
    mesh = get_dist_util()
    taken = shards.split_axis(tensor_sbp) if mesh.tensor_parallel_size > 1 else None
    free = [
        axis for axis in (0, 1) if len(shape) > 1 and axis != taken and shape[axis] >= mesh.data_parallel_size
    ]
    even = [axis for axis in free if shape[axis] % mesh.data_parallel_size == 0]
    if even or mesh.is_tensor_model_parallel():  # on two mesh axes, a graph aborts on unequal shards
        free = even
    return get_nd_sbp([flow.sbp.split(free[0]) if free else flow.sbp.broadcast, tensor_sbp])


def same_sbp(lhs_sbp: Sequence[Any], rhs_sbp: Sequence[Any]) -> bool:
    return tuple(lhs_sbp) == tuple(rhs_sbp)


def get_rank() -> int:
    return flow.env.get_rank()


def get_local_rank() -> int:
    return flow.env.get_local_rank()


def get_world_size() -> int:
    return flow.env.get_world_size()


def get_num_nodes() -> int:
    return flow.env.get_node_size()


def ranks_on_this_host() -> range:
    first = get_rank() - get_local_rank()
    return range(first, first + get_world_size() // get_num_nodes())


def is_main_process() -> bool:
    return get_rank() == 0


def is_last_process() -> bool:
    return get_rank() == get_world_size() - 1


def get_data_parallel_rank() -> int:
    return get_rank() // get_tensor_parallel_size() % get_data_parallel_size()


def get_data_parallel_size() -> int:
    return get_dist_util().data_parallel_size


def get_tensor_parallel_size() -> int:
    return get_dist_util().tensor_parallel_size


def get_pipeline_parallel_size() -> int:
    return get_dist_util().pipeline_parallel_size


def synchronize() -> None:
    if get_world_size() > 1:
        flow.comm.barrier()


def convert_to_distributed_default_setting(t: flow.Tensor) -> flow.Tensor:
    """A local tensor becomes broadcast on stage 0; a global one moves to the layout's device."""
    if t.is_global:
        return t.to_global(placement=flow.placement(get_dist_util().device_type, t.placement.ranks))
    return t.to_global(placement=get_layer_placement(0), sbp=get_broadcast_sbp())


def _whole_on(tensor: flow.Tensor, ranks: Any, device: str | None) -> flow.Tensor:
    # Two steps, since OneFlow cannot change a 2-D signature and the ranks at once.
    whole = tensor.to_global(sbp=[flow.sbp.broadcast] * len(tensor.sbp))
    placement = flow.placement(_device(device), ranks)
    return whole.to_global(placement=placement, sbp=[flow.sbp.broadcast] * placement.ranks.ndim)


def ttol(
    tensor: flow.Tensor, pure_local: bool = False, device: str = "cuda", ranks: Any = None
) -> flow.Tensor:
    """The whole tensor as a local one on `ranks` (all by default); with `pure_local`, this rank's shard."""
    if tensor.is_local:
        return tensor
    if pure_local:
        return tensor.to_local()
    return _whole_on(tensor, list(range(get_world_size())) if ranks is None else ranks, device).to_local()


def tton(tensor: flow.Tensor, local_only: bool = False, ranks: Any = None) -> np.ndarray:
    return shards.read_local(ttol(tensor.detach(), local_only, "cpu", ranks)).copy()


def tensor_to_rank0(tensor: flow.Tensor, device: str = "cuda", to_local: bool = False) -> flow.Tensor:
    if tensor.is_local:
        return tensor
    tensor = _whole_on(tensor, [0], device)
    return tensor.to_local() if to_local else tensor


def all_gather_array(values: np.ndarray) -> np.ndarray:
    """Stack equally shaped arrays from all ranks, in rank order. Every rank must call it."""
    world = get_world_size()
    if world == 1:
        return values[None]
    placement, shape = flow.placement("cpu", list(range(world))), (world, *values.shape)
    rows = shards.from_local(flow.from_numpy(values[None].copy()), shape, placement, [flow.sbp.split(0)])
    return shards.read_local(rows.to_global(sbp=flow.sbp.broadcast)).copy()


def all_gather_py_object(obj: Any) -> list:
    """Every rank's object, in rank order. Every rank must call it."""
    if get_world_size() == 1:
        return [obj]
    payload = np.frombuffer(pickle.dumps(obj), np.uint8)
    sizes = all_gather_array(np.array([len(payload)], np.int64))[:, 0]
    rows = all_gather_array(np.pad(payload, (0, sizes.max() - len(payload))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def broadcast_py_object(obj: Any, src: int = 0) -> Any:
    return all_gather_py_object(obj if get_rank() == src else None)[src]
