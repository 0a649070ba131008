"""The run plan: the sizes of batch, mesh and schedule, and the mode, as a pure function of plain values.

Nothing here needs OneFlow or live ranks, so a plan can be made for a cluster that has not been started.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from libai.engine.settings import RunSettings
from libai.errors import ConfigError
from libai.native.gpus import Gpus
from libai.parallel.mesh import LayoutSettings, Mesh, build_mesh, divisors, parallel_sizes, positive_int
from libai.pipeline import build_schedule, stage_owners


@dataclass(frozen=True)
class Cluster:
    """The ranks that a run has, and what they can do."""

    world_size: int = 1
    num_nodes: int = 1
    gpus: Gpus = Gpus()
    compiled_kernels: bool = True
    cpu_amp_obstacle: str = ""  # why the CPUs cannot train in mixed precision, if they cannot
    cpu_amp_route: str = ""  # or how they do, and how fast that is


@dataclass(frozen=True)
class RunPlan:
    mesh: Mesh
    micro_batch_size: int
    accumulation_steps: int
    use_graph: bool
    amp: bool | str  # as in `RunSettings`
    recompute: bool
    notes: tuple[str, ...]  # where the run is not quite what the config asked for
    bitwise: bool = False

    @property
    def global_batch_size(self) -> int:
        return self.micro_batch_size * self.mesh.data_parallel_size * self.accumulation_steps

    def __str__(self) -> str:
        mesh = self.mesh
        lines = [
            f"Run plan: {'graph' if self.use_graph else 'eager'} mode on {mesh.device_type}"
            + ", bitwise" * self.bitwise,
            f"ranks: {mesh.world_size} = data {mesh.data_parallel_size} "
            + f"x context {mesh.context_parallel_size} " * (mesh.context_parallel_size > 1)
            + f"x tensor {mesh.tensor_parallel_size} x pipeline {mesh.pipeline_parallel_size}"
            + f", experts over {mesh.expert_parallel_size} data ranks" * (mesh.expert_parallel_size > 1)
            + ", sequence parallel" * mesh.sequence_parallel
            + f", ZeRO {mesh.zero_stage}" * bool(mesh.zero_stage),
            f"global batch: {self.global_batch_size} = micro-batch {self.micro_batch_size} "
            f"x data {mesh.data_parallel_size} x accumulation {self.accumulation_steps}",
        ]
        if mesh.layer_stages:
            layers = [mesh.layer_stages.count(stage) for stage in range(mesh.num_stages)]
            lines.append(
                f"pipeline: {mesh.pipeline_schedule}, layers per stage {layers}, "
                f"on pipeline ranks {list(mesh.stage_owners)}"
            )
        return "\n  ".join(lines)


def plan_run(settings: RunSettings, cluster: Cluster, num_layers: int | None = None) -> RunPlan:
    """Fit `settings` to `cluster`, or refuse them. A pipeline needs the model's `num_layers`, here or in the layout."""
    mesh = _mesh(settings.layout, cluster, num_layers)
    micro, steps = _batch_sizes(settings, mesh.data_parallel_size)
    if settings.bitwise and (uncovered := next(_beyond_bitwise(settings, mesh, cluster, micro), "")):
        raise ConfigError(f"train.bitwise does not cover {uncovered}, or set train.bitwise=False.")
    if mesh.is_pipeline_model_parallel():  # this refuses a schedule that has too few micro-batches
        build_schedule(mesh.pipeline_schedule, mesh.pipeline_parallel_size, steps, mesh.pipeline_chunks)
    obstacle = _graph_obstacle(settings, mesh) if settings.graph else ""
    sizes = mesh.tensor_parallel_size, mesh.pipeline_parallel_size, mesh.zero_stage
    drawback = graph_drawback(settings, mesh.device_type, *sizes) if settings.graph and not obstacle else ""
    use_graph = settings.graph and not obstacle and not drawback
    if obstacle and settings.graph_required:
        raise ConfigError(f"graph.required is set, but {obstacle}. Change one of them.")
    notes = list(_notes_on_sizes(settings, mesh, micro))
    if settings.layout.device_type is None and cluster.gpus.why_unused:
        notes.append(cluster.gpus.why_unused)
    if use_graph:
        notes += _notes_on_graph_memory(settings, mesh, cluster)
    elif obstacle:
        notes.append(f"{obstacle[0].upper()}{obstacle[1:]}, so it runs eagerly.")
    elif drawback:
        notes.append(f"On a CPU, {drawback}, so this run is eager. graph.required=True gives the graph.")
    elif settings.graph_required:
        notes.append("graph.required has no effect, because graph.enabled is False.")
    _require_all_to_all(settings, mesh, cluster)
    notes += _notes_on_arithmetic(settings, mesh, cluster)
    if settings.bitwise and mesh.zero_stage > 1:
        notes.append("Under train.bitwise, ZeRO 2 and 3 use as much peak memory as ZeRO 1.")
    return RunPlan(
        mesh, micro, steps, use_graph, settings.amp, settings.recompute, tuple(notes), settings.bitwise
    )


def graph_drawback(
    settings: RunSettings, device_type: str, tensor: int, pipeline: int, zero_stage: int
) -> str:
    """Why eager mode is the better choice for these parallel sizes, or nothing.

    A graph class of the user's own may change the training, so it counts as asking for the graph.
    """
    if device_type != "cpu" or settings.graph_required or settings.own_graph:
        return ""
    if pipeline > 1:
        return "a pipeline needs more memory as a static graph"
    if tensor > 1:
        return "a static graph keeps in memory all that tensor ranks exchange"
    if zero_stage:
        return "a static graph holds whole weights and gradients, which undoes much of ZeRO's saving"
    return ""


def _mesh(layout: LayoutSettings, cluster: Cluster, num_layers: int | None) -> Mesh:
    if layout.device_type == "cuda" and cluster.gpus.obstacle:
        raise ConfigError(
            f"train.dist.device_type is cuda, but {cluster.gpus.obstacle}. Set it to cpu or null."
        )
    if layout.pipeline_num_layers is None and layout.custom_pipeline_stage_id is None:
        layout = replace(layout, pipeline_num_layers=num_layers)
    *_, ranks = parallel_sizes(layout, cluster.world_size)
    chunks = positive_int(layout.pipeline_chunks, "train.dist.pipeline_chunks", default=2)
    owners = stage_owners(layout.pipeline_schedule or "1f1b", ranks, chunks)
    return build_mesh(
        layout, cluster.world_size, cluster.num_nodes, cluster.gpus.usable, owners if ranks > 1 else None
    )


def _beyond_bitwise(settings: RunSettings, mesh: Mesh, cluster: Cluster, micro: int) -> Iterator[str]:
    """What would change the bits, or has not been shown to keep them, each with its remedy."""
    for axis in "tensor", "context", "expert":
        if mesh.size(axis) > 1:
            yield f"{axis} parallelism, which reorders sums. Set train.dist.{axis}_parallel_size=1"
    if mesh.device_type == "cuda":
        yield "CUDA, whose kernels add in no fixed order. Set train.dist.device_type=cpu"
    if settings.amp:
        yield "mixed precision, in float16 or bfloat16. Set train.amp.enabled=False"
    if not cluster.compiled_kernels:
        yield "OneFlow's stock kernels. See `libai env` for why the plug-in is missing and mend that"
    if settings.micro_batch_size is None:
        yield f"a micro-batch size that follows from the layout. Set train.train_micro_batch_size, as to {micro}"
    elif micro != settings.micro_batch_size:
        fitting = divisors((settings.global_batch_size or 0) // settings.micro_batch_size)[:12]
        yield (
            f"a micro-batch that shrinks, as train.train_micro_batch_size={settings.micro_batch_size} would to "
            f"{micro} on {mesh.data_parallel_size} data ranks. "
            + (
                "Make train.global_batch_size a multiple of it"
                if (settings.global_batch_size or 0) % settings.micro_batch_size
                else f"Use one of the data sizes {fitting}, with train.num_accumulation_steps=null"
            )
        )


def _graph_obstacle(settings: RunSettings, mesh: Mesh) -> str:
    """Why this layout cannot run as a graph, or nothing. What the model itself prevents shows when it is traced."""
    if settings.bitwise:
        return "a static graph adds up gradients in an order of its own, which train.bitwise rules out"
    if mesh.context_parallel_size > 1:
        return "a static graph can hang in the exchanges of context parallelism"
    if mesh.expert_parallel_size > 1:
        return "a static graph cannot express expert parallelism"
    if mesh.is_pipeline_model_parallel() and mesh.pipeline_schedule != "1f1b":
        return f"a static graph cannot express the {mesh.pipeline_schedule} schedule"
    if mesh.is_pipeline_model_parallel() and settings.trace_iteration is not None:
        return "a static graph cannot time this pipeline for train.dist.pipeline_trace_iter"
    return ""


def _notes_on_graph_memory(settings: RunSettings, mesh: Mesh, cluster: Cluster) -> Iterator[str]:
    if mesh.zero_stage:
        yield (
            "In graph mode, ZeRO 2 and 3 use as much peak memory as ZeRO 1, because a graph holds whole weights "
            "and gradients while it runs. Set graph.enabled=False for the full saving."
        )
    splits_model = mesh.is_tensor_model_parallel() or mesh.is_pipeline_model_parallel()
    if settings.recompute and mesh.device_type == "cpu" and (splits_model or not cluster.compiled_kernels):
        yield (
            "Recomputation saves no memory in this graph: on a CPU it needs the compiled kernels, and neither "
            "tensor nor pipeline parallelism. Set graph.enabled=False for the saving."
        )


def _require_all_to_all(settings: RunSettings, mesh: Mesh, cluster: Cluster) -> None:
    splits_positions = mesh.sequence_parallel or mesh.context_parallel_size > 1
    is_mixed_on_gpus = settings.amp and mesh.device_type == "cuda"
    in_bfloat16 = is_mixed_on_gpus and cluster.gpus.half_type(settings.amp) == "bfloat16"
    if splits_positions and in_bfloat16 and not cluster.compiled_kernels:
        raise ConfigError(
            "Sequence and context parallelism in bfloat16 need the compiled kernels, and `libai env` says why "
            "they are not in use. Without them, set train.amp.dtype=float16."
        )


def _notes_on_arithmetic(settings: RunSettings, mesh: Mesh, cluster: Cluster) -> Iterator[str]:
    amp, on_gpu = settings.amp, mesh.device_type == "cuda"
    if not amp:
        if settings.names_amp_dtype:
            yield "train.amp.dtype has no effect, because train.amp.enabled is False."
    elif (cluster.gpus.half_type(amp) if on_gpu else amp) == "float16":
        yield (
            "Training multiplies matrices in float16, with a dynamic loss scale, and keeps weights in float32."
            + " A CPU only imitates float16, which is slower than float32." * (not on_gpu)
        )
    elif on_gpu or not cluster.cpu_amp_obstacle:
        route = f": {cluster.cpu_amp_route}" if cluster.cpu_amp_route and not on_gpu else ""
        yield f"Training multiplies matrices in bfloat16, and sums and keeps weights in float32{route}."
    else:
        yield f"train.amp.enabled is set, but this run is in float32: {cluster.cpu_amp_obstacle}."
    if settings.native_dropout:
        yield (
            "With train.native_dropout, the masks depend on the layout and the mode, all ranks draw the same ones, "
            "and a resumed graph starts them again."
            if on_gpu
            else "train.native_dropout has no effect, because this run is on the CPU."
        )


def _batch_sizes(settings: RunSettings, ranks: int) -> tuple[int, int]:
    """Micro-batch size and accumulation steps, from any of those two and the global batch size."""
    micro, steps, whole = settings.micro_batch_size, settings.accumulation_steps, settings.global_batch_size
    if whole is None:
        if micro is None:
            raise ConfigError("Set train.train_micro_batch_size or train.global_batch_size.")
        return micro, steps or 1
    if whole % ranks:
        raise ConfigError(
            f"train.global_batch_size={whole} does not split among {ranks} data-parallel ranks. Use a global "
            f"batch of {math.ceil(whole / ranks) * ranks}, or one of these data sizes: {divisors(whole)[:12]}."
        )
    share = whole // ranks
    fits = [size for size in divisors(share) if steps in (None, share // size)]
    if micro is None and fits:
        micro = fits[-1]
    elif micro is not None and settings.shrink_micro_batch:
        micro = max((size for size in fits if size <= micro), default=micro)
    if micro not in fits:
        fit = max(size for size in divisors(share) if size <= (micro or share))
        raise ConfigError(
            f"train.global_batch_size={whole} is not train_micro_batch_size ({micro or 'any'}) x data-parallel size "
            f"({ranks}) x num_accumulation_steps ({steps or 'any'}). This would fit: "
            f"train.train_micro_batch_size={fit} train.num_accumulation_steps={share // fit}."
        )
    assert micro is not None
    return micro, share // micro


def _notes_on_sizes(settings: RunSettings, mesh: Mesh, micro: int) -> Iterator[str]:
    layout = settings.layout
    if settings.micro_batch_size not in (None, micro):
        yield (
            f"The micro-batch shrinks from {settings.micro_batch_size} to {micro}, to keep the global batch "
            f"of {settings.global_batch_size} on {mesh.data_parallel_size} data-parallel ranks."
        )
    if layout.zero_stage and not mesh.zero_stage:
        yield "ZeRO has nothing to split, because the data-parallel size is 1."
    if layout.sequence_parallel and not mesh.sequence_parallel:
        yield "Sequence parallelism has nothing to split, because the tensor-parallel size is 1."
    is_set = dict(
        pipeline_schedule=mesh.pipeline_schedule != "1f1b",
        custom_pipeline_stage_id=layout.custom_pipeline_stage_id is not None,
        pipeline_trace_iter=settings.trace_iteration is not None,
    )
    for key in filter(is_set.get, () if mesh.is_pipeline_model_parallel() else is_set):
        yield f"train.dist.{key} has no effect, because the pipeline-parallel size is 1."
