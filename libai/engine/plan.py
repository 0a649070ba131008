"""The run plan: sizes of batch, mesh and schedule, resolved and checked once, before any work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from libai import parallel
from libai.config import try_get_key
from libai.config.known_keys import target_of
from libai.config.nodes import is_call
from libai.errors import ConfigError
from libai.hub.pretrained import load_pretrained, recipe_in
from libai.kernels import precision
from libai.parallel.layout import derived_keys
from libai.parallel.mesh import LayoutSettings, Mesh, build_mesh, divisors, parallel_sizes, positive_int
from libai.pipeline import build_schedule, stage_owners
from libai.runtime import plugin


@dataclass(frozen=True)
class RunPlan:
    mesh: Mesh
    micro_batch_size: int
    accumulation_steps: int
    use_graph: bool
    notes: tuple[str, ...]  # where the run is not quite what the config asked for

    @property
    def global_batch_size(self) -> int:
        return self.micro_batch_size * self.mesh.data_parallel_size * self.accumulation_steps

    def __str__(self) -> str:
        mesh = self.mesh
        lines = [
            f"Run plan: {'graph' if self.use_graph else 'eager'} mode on {mesh.device_type}",
            f"ranks: {mesh.world_size} = data {mesh.data_parallel_size} x tensor {mesh.tensor_parallel_size} "
            f"x pipeline {mesh.pipeline_parallel_size}"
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


def resolve_plan(cfg: Any) -> RunPlan:
    """The plan for this config on this run's ranks. It changes nothing."""
    train = cfg.train
    _check_settings(train)
    mesh = _mesh(cfg)
    micro, steps = _batch_sizes(train, mesh.data_parallel_size)
    if mesh.is_pipeline_model_parallel():
        build_schedule(train.dist.pipeline_schedule, mesh.pipeline_parallel_size, steps, mesh.pipeline_chunks)
    use_graph, notes = _mode(cfg, mesh)
    return RunPlan(mesh, micro, steps, use_graph, (*_notes(train, mesh, micro), *notes))


def apply_plan(plan: RunPlan, cfg: Any) -> None:
    """Put the plan in force, and its sizes where users' code reads them."""
    parallel.set_mesh(plan.mesh)
    cfg.train.dist.update(derived_keys(plan.mesh))
    cfg.train.train_micro_batch_size = plan.micro_batch_size
    cfg.train.num_accumulation_steps = plan.accumulation_steps
    cfg.train.global_batch_size = plan.global_batch_size


def _check_settings(train: Any) -> None:
    for key in "start_iter", "consumed_train_samples", "consumed_valid_samples":
        if train[key]:
            raise ConfigError(
                f"train.{key}={train[key]} cannot be set: progress comes from a checkpoint, by --resume."
            )
    positive_int(train.test_micro_batch_size, "train.test_micro_batch_size")
    positive_int(train.log_period, "train.log_period")
    positive_int(train.evaluation.eval_iter, "train.evaluation.eval_iter")
    if type(train.seed) is not int or train.seed < 0:
        raise ConfigError(f"train.seed must be a whole number of at least 0, not {train.seed!r}.")
    for key, most in ("train_iter", math.inf), ("train_epoch", math.inf), ("warmup_ratio", 1):
        if type(train[key] or 0) not in (int, float) or not 0 <= (train[key] or 0) <= most:
            raise ConfigError(f"train.{key} must be a number from 0 to {most}, not {train[key]!r}.")


def _mesh(cfg: Any) -> Mesh:
    layout, zero = dict(cfg.train.dist), cfg.train.zero_optimization
    if zero.enabled and zero.stage not in (1, 2, 3):
        raise ConfigError(f"train.zero_optimization.stage must be 1, 2 or 3, not {zero.stage!r}.")
    if layout["device_type"] == "cuda" and not parallel.has_cuda():
        raise ConfigError("train.dist.device_type is cuda, but OneFlow finds no GPU. Set it to cpu or null.")
    ranks = parallel_sizes(LayoutSettings.read(layout), parallel.get_world_size())[2]
    if layout["pipeline_num_layers"] is None and layout["custom_pipeline_stage_id"] is None:
        layout["pipeline_num_layers"] = _count_layers(cfg, ranks > 1)
    chunks = positive_int(layout["pipeline_chunks"], "train.dist.pipeline_chunks")
    owners = stage_owners(layout["pipeline_schedule"], ranks, chunks)
    return build_mesh(
        LayoutSettings.read(layout, zero.stage if zero.enabled else 0),
        parallel.get_world_size(),
        parallel.get_num_nodes(),
        parallel.has_cuda(),
        owners if ranks > 1 else None,
    )


def _count_layers(cfg: Any, pipelined: bool) -> int | None:
    """The model's layers, as far as its config tells before it is built."""
    node, name = cfg.get("model"), try_get_key(cfg, "model.name_or_folder")
    # A project may have its own function around load_pretrained.
    if name and is_call(node) and target_of(node) is not load_pretrained:
        node = dict(_target_=load_pretrained, name_or_folder=name)
    if pipelined and (recipe := recipe_in(node)):  # only then, as it may download
        return recipe.num_layers
    layers = try_get_key(
        cfg, *(f"model.{at}{key}" for at in ("cfg.", "") for key in ("hidden_layers", "depth"))
    )
    decoder = try_get_key(cfg, "model.cfg.decoder_layers", "model.decoder_layers", default=0)
    if isinstance(layers, int):  # a decoder follows its encoder, and None means that it is as deep
        return layers + (layers if decoder is None else decoder)
    listed = try_get_key(cfg, "model.layers")
    return len(listed) if layers is None and hasattr(listed, "__len__") else layers


def _mode(cfg: Any, mesh: Mesh) -> tuple[bool, list[str]]:
    """Whether the run is a graph, and notes on what its mode and precision cannot give."""
    train, notes = cfg.train, []
    use_graph = bool(try_get_key(cfg, "graph.enabled", default=True))
    if use_graph and mesh.is_pipeline_model_parallel():
        if mesh.pipeline_schedule != "1f1b":
            use_graph = False
            notes.append(
                f"A static graph cannot express the {mesh.pipeline_schedule} schedule, so it runs eagerly."
            )
        elif train.dist.pipeline_trace_iter is not None:
            use_graph = False
            notes.append("A static graph's actions cannot be traced, so this pipeline runs eagerly.")
    if use_graph and mesh.zero_stage:
        notes.append(
            "In a graph the ZeRO stages coincide at their peak, since it holds whole weights and gradients while "
            "it runs. Set graph.enabled=False for the full saving."
        )
    keeps_buffers = mesh.device_type == "cpu" and (
        plugin is None or mesh.tensor_parallel_size * mesh.pipeline_parallel_size > 1
    )
    if use_graph and train.activation_checkpoint.enabled and keeps_buffers:
        notes.append(
            "Recomputation saves no memory in this graph: on a CPU it needs the compiled kernels, and neither "
            "tensor nor pipeline parallelism. Set graph.enabled=False for the saving."
        )
    if train.amp.enabled:
        reason = precision.obstacle(mesh.device_type)
        notes.append(
            f"train.amp.enabled is set, but this run is in float32: {reason}."
            if reason
            else "Training multiplies matrices in bfloat16, and sums and keeps weights in float32."
        )
    return use_graph, notes


def _batch_sizes(train: Any, ranks: int) -> tuple[int, int]:
    """Micro-batch size and accumulation steps, from any of those two and the global batch size."""
    micro, steps, whole = (
        None if train[key] is None else positive_int(train[key], f"train.{key}")
        for key in ("train_micro_batch_size", "num_accumulation_steps", "global_batch_size")
    )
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
    elif micro is not None and train.shrink_micro_batch:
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


def _notes(train: Any, mesh: Mesh, micro: int) -> Iterator[str]:
    if train.train_micro_batch_size not in (None, micro):
        yield (
            f"The micro-batch shrinks from {train.train_micro_batch_size} to {micro}, to keep the global batch "
            f"of {train.global_batch_size} on {mesh.data_parallel_size} data-parallel ranks."
        )
    if train.zero_optimization.enabled and not mesh.zero_stage:
        yield "ZeRO has nothing to split, because the data-parallel size is 1."
    if train.dist.sequence_parallel and not mesh.sequence_parallel:
        yield "Sequence parallelism has nothing to split, because the tensor-parallel size is 1."
    if not mesh.is_pipeline_model_parallel():
        unset = dict(pipeline_schedule="1f1b", custom_pipeline_stage_id=None, pipeline_trace_iter=None)
        for key in (key for key, default in unset.items() if train.dist[key] != default):
            yield f"train.dist.{key} has no effect, because the pipeline-parallel size is 1."
