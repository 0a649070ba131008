"""What happens before a trainer is built: checks, the output folder, the log, and the run's own record."""

import copy
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf

from libai.checkpoint.store import redact
from libai.config import LazyConfig, yaml_syntax
from libai.config.check import check_config, with_defaults
from libai.data import fingerprint
from libai.engine import provenance, run_folder
from libai.engine.plan import RunPlan, apply_plan, resolve_plan
from libai.errors import ConfigError, LibaiError
from libai.runtime import flow, kernel_status
from libai.utils import distributed as dist
from libai.utils import failure
from libai.utils.logger import setup_logger

logger = logging.getLogger(__name__)
T = TypeVar("T")

# The record of the run that this one repeats or continues, and the name to write its own under.
_earlier_record: dict[str, Any] | None = None
_record_name = "run.json"


def default_setup(cfg: Any, args: Any = None) -> None:
    """Check `cfg`, put its layout in force, take the output folder, and start the log. Every rank calls this."""
    global _earlier_record, _record_name
    failure.install()
    resume, eval_only = (bool(getattr(args, flag, False)) for flag in ("resume", "eval_only"))
    warnings = check_config(cfg, ("model", "dataloader", "train", "graph") + ("optim",) * (not eval_only))
    with_defaults(cfg)
    if getattr(args, "fast_dev_run", False):
        cfg.train.update(train_epoch=0, train_samples=None, train_iter=20, log_period=1)
        cfg.train.evaluation.update(eval_period=10, eval_after_n_epoch=None)
    _refuse_differing_configs(values := _flat(_as_saved(cfg)))
    plan = resolve_plan(cfg)

    folder, source = Path(cfg.train.output_dir), Path(getattr(args, "config_file", None) or "")
    on_main(lambda: run_folder.claim(folder))
    if resume or source.suffix.lower() in (".yaml", ".yml"):
        _earlier_record = provenance.read_record(folder if resume else source.parent)
    moved_to = None
    if not resume and not eval_only:
        moved_to = on_main(lambda: run_folder.set_aside_earlier_run(folder, cfg))
    if moved_to:  # rank 0 has repointed the paths into it
        for key, (_, path) in on_main(lambda: _differing(values, _flat(_as_saved(cfg)))).items():
            OmegaConf.update(cfg, key, path)
    folder.mkdir(parents=True, exist_ok=True)
    setup_logger(str(folder), dist.get_rank())
    if moved_to:
        logger.info("The earlier run in %s has moved to %s.", folder, moved_to)

    continues = (resume or eval_only) and dist.broadcast_py_object((folder / "config.yaml").exists())
    _record_name = _unused_name(folder, "run", "json") if continues else "run.json"
    if dist.is_main_process():
        warnings += _save_config(_rerunnable(cfg, plan), folder, keep=continues and eval_only)
        provenance.write_record(folder, provenance.run_record({}), _record_name)
    for warning in (*warnings, *plan.notes):
        logger.warning(warning)
    logger.info("%s\n  %s", plan, kernel_status())
    cfg.train.resume = resume
    apply_plan(plan, cfg)
    if plan.mesh.device_type == "cuda":
        flow.boxing.nccl.set_fusion_threshold_mbytes(cfg.train.nccl_fusion_threshold_mb)
        flow.boxing.nccl.set_fusion_max_ops_num(cfg.train.nccl_fusion_max_ops)
        if cfg.train.rdma_enabled and plan.mesh.num_nodes > 1:
            flow.env.init_rdma()


def record_data(cfg: Any, loaders: Mapping[str, Any]) -> None:
    """Add the data's fingerprints to the run's record, and warn of what differs from the earlier run's."""
    if dist.is_main_process() and os.path.isdir(cfg.train.output_dir):
        record = provenance.run_record(
            {
                name: fingerprint(loader.dataset)
                for name, loader in loaders.items()
                if hasattr(loader, "dataset")
            }
        )
        provenance.write_record(cfg.train.output_dir, record, _record_name)
        for difference in provenance.differences(_earlier_record, record) if _earlier_record else ():
            logger.warning("This run may differ from the earlier one. %s", difference)


def on_main(work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and give every rank its result or its error."""
    outcome: Any = None
    if dist.is_main_process():
        try:
            outcome = work()
        except LibaiError as error:
            outcome = error
    if isinstance(outcome := dist.broadcast_py_object(outcome), LibaiError):
        raise outcome
    return outcome


def _as_saved(cfg: Any) -> Any:
    """`cfg` as plain data, the way that it loads from YAML. What cannot be saved is refused here."""
    with tempfile.TemporaryDirectory() as scratch:
        LazyConfig.save(cfg, path := Path(scratch, "config.yaml"))
        return yaml_syntax.parse(path.read_text(encoding="utf-8"), path)


def _flat(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict | list) or not value:
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in _flat(item, f"{prefix}.{key}".lstrip(".")).items()}


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (old.get(key, "unset"), new.get(key, "unset")) for key in sorted({*old, *new})}
    return {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def _listed(differing: Mapping[str, tuple[Any, Any]], wording: str) -> str:
    def show(key: str, value: Any) -> str:
        return (
            "(hidden)"
            if "storage_options" in key
            else repr(redact(value) if isinstance(value, str) else value)
        )

    return "; ".join(wording.format(key, show(key, a), show(key, b)) for key, (a, b) in differing.items())


def _refuse_differing_configs(values: Mapping[str, Any]) -> None:
    configs = dist.all_gather_py_object(values)
    for rank, other in enumerate(configs):
        if differing := _differing(configs[0], other):
            listed = _listed(differing, "{} is {} and {}")
            raise ConfigError(
                f"The configs of ranks 0 and {rank} differ: {listed}. Start every host with the same."
            )


def _rerunnable(cfg: Any, plan: RunPlan) -> Any:
    """`cfg` with the global batch fixed, and with what follows from the number of ranks left open."""
    saved = copy.deepcopy(cfg)
    saved.train.update(
        global_batch_size=plan.global_batch_size,
        train_micro_batch_size=plan.micro_batch_size,
        num_accumulation_steps=None,
        shrink_micro_batch=True,
    )
    saved.train.dist.data_parallel_size = None
    saved.train.pop("resume", None)
    saved.dataloader.pop("consumed_samples", None)
    return saved


def _unused_name(folder: Path, stem: str, suffix: str) -> str:
    return next(name for n in itertools.count(1) if not (folder / (name := f"{stem}.{n}.{suffix}")).exists())


def _save_config(cfg: Any, folder: Path, keep: bool) -> list[str]:
    """Write config.yaml, unless told to `keep` the one that is there. One that differs is kept beside it."""
    if keep:
        return []
    path, warnings = folder / "config.yaml", []
    if path.exists():
        old = _flat(yaml_syntax.parse(path.read_text(encoding="utf-8"), path))
        if differing := _differing(old, _flat(_as_saved(cfg))):
            kept = _unused_name(folder, "config", "yaml")
            shutil.copy(path, folder / kept)
            listed = _listed(differing, "{} was {} and is now {}")
            warnings.append(
                f"The run goes on with another config (the earlier one is kept as {kept}): {listed}."
            )
    LazyConfig.save(cfg, path)
    return warnings
