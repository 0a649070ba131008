"""Make the run plan for a config on the ranks of this run, and put it in force."""

import logging

from omegaconf import DictConfig

from libai import parallel
from libai.engine.plan import Cluster, RunPlan, plan_run
from libai.engine.settings import RunSettings
from libai.hub.pretrained import layers_of_model
from libai.kernels import precision
from libai.kernels.cuda_masks import use_native_masks
from libai.parallel.layout import derived_keys
from libai.runtime import gpus, plugin

logger = logging.getLogger(__name__)

# The plan in force, and what its config said once the plan was in force.
_in_force: tuple[RunPlan, RunSettings, int | None] | None = None


def plan_for(cfg: DictConfig, own_graph: bool = False) -> RunPlan:
    """The plan for `cfg`, and for a trainer that has its own `build_graph` if `own_graph`.

    It is computed once, unless such a trainer or an edit of the config comes after `default_setup`.
    """
    settings = RunSettings.read(cfg, own_graph)
    layers = layers_in(cfg, settings)
    if _in_force is not None and _in_force[1:] == (settings, layers):
        return _in_force[0]
    gpus_of_run = parallel.agree_on_gpus()
    on_gpus = gpus_of_run.usable and settings.layout.device_type != "cpu"
    choice = precision.cpu_choice() if settings.amp in (True, "bfloat16") and not on_gpus else None
    cluster = Cluster(
        parallel.get_world_size(),
        parallel.get_num_nodes(),
        gpus_of_run,
        compiled_kernels=plugin is not None,
        cpu_amp_obstacle=choice.reason if choice and not choice.bfloat16 else "",
        cpu_amp_route=choice.reason if choice and choice.bfloat16 else "",
    )
    return plan_run(settings, cluster, layers)


def plan_for_trainer(cfg: DictConfig, own_graph: bool) -> RunPlan:
    """Put a trainer's plan in force. `default_setup`, which knows no trainer, may have logged another mode."""
    plan = plan_for(cfg, own_graph)
    if own_graph and plan.use_graph and not plan_for(cfg).use_graph:
        logger.warning("The trainer has its own build_graph, so this run is a graph after all.")
        for note in plan.notes:
            logger.warning(note)
    apply_plan(plan, cfg, own_graph)
    return plan


def apply_plan(plan: RunPlan, cfg: DictConfig, own_graph: bool = False) -> None:
    """Lay this process out by the plan, and copy its sizes to the keys where users' scripts look for them."""
    global _in_force
    if plan.mesh.device_type == "cuda":
        gpus.set_tf32(cfg.train.tf32)
    parallel.set_mesh(plan.mesh)
    use_native_masks(bool(cfg.train.native_dropout))
    cfg.train.dist.update(derived_keys(plan.mesh))
    cfg.train.train_micro_batch_size = plan.micro_batch_size
    cfg.train.num_accumulation_steps = plan.accumulation_steps
    cfg.train.global_batch_size = plan.global_batch_size
    settings = RunSettings.read(cfg, own_graph)
    _in_force = plan, settings, layers_in(cfg, settings)


def layers_in(cfg: DictConfig, settings: RunSettings) -> int | None:
    """The model's number of layers, if a pipeline needs it and the config tells it before the model is built."""
    layout = settings.layout
    told = layout.pipeline_num_layers is not None or layout.custom_pipeline_stage_id is not None
    if told or layout.pipeline_parallel_size in (None, 1):
        return None
    return layers_of_model(cfg.get("model"))
