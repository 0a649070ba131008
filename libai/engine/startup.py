"""What happens before a trainer is built: checks, the output folder, the log, and the run's own record."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from libai import parallel
from libai.config.check import check_config, with_defaults
from libai.config.compare import differing
from libai.data import fingerprint
from libai.engine import run_folder
from libai.engine.plan import RunPlan
from libai.engine.planning import apply_plan, plan_for
from libai.engine.saved_config import as_saved, refuse_differing_configs, save_config
from libai.errors import ConfigError
from libai.runtime import flow, kernel_status
from libai.utils import failure, progress, provenance
from libai.utils.logger import setup_logger

logger = logging.getLogger(__name__)


@dataclass
class _Start:
    """How this process's run was started. Scripts hand the trainer nothing but the config."""

    resume: bool = False
    eval_only: bool = False
    fast_dev_run: bool = False
    dry_run: bool = False
    earlier_record: dict[str, Any] | None = None  # of the run that this one repeats or continues
    record_name: str = "run.json"


_start = _Start()


def default_setup(cfg: Any, args: Any = None) -> None:
    """Check `cfg`, put its layout in force, take the output folder, and start the log. Every rank calls this."""
    global _start
    failure.install()
    progress.note("began")
    flags: dict[str, Any] = {
        flag: bool(getattr(args, flag, False)) for flag in ("resume", "eval_only", "fast_dev_run", "dry_run")
    }
    _start = _Start(**flags)
    if _start.dry_run and _start.eval_only:
        raise ConfigError("--dry-run tries a training run, so it does not go with --eval-only. Drop one.")
    sections = ("model", "dataloader", "train", "graph") + ("optim",) * (not _start.eval_only)
    warnings = check_config(cfg, sections)
    with_defaults(cfg)
    if _start.fast_dev_run:
        cfg.train.update(train_epoch=0, train_samples=None, train_iter=20, log_period=1)
        cfg.train.evaluation.update(eval_period=10, eval_after_n_epoch=None)
    refuse_differing_configs(values := as_saved(cfg))
    plan = plan_for(cfg)

    folder, source = Path(cfg.train.output_dir), Path(getattr(args, "config_file", None) or "")
    if _start.resume or source.suffix.lower() in (".yaml", ".yml"):
        _start.earlier_record = provenance.read_record(folder if _start.resume else source.parent)
    if _start.dry_run:
        setup_logger(None, parallel.get_rank())
        warnings += parallel.on_main(lambda: run_folder.preview(folder, _start.resume))
    else:
        _take_folder(folder, cfg, values)
        warnings += _record_run(folder, cfg, plan)
    for warning in (*warnings, *plan.notes):
        logger.warning(warning)
    logger.info("%s\n  %s", plan, kernel_status())
    cfg.train.resume = _start.resume
    apply_plan(plan, cfg)
    if plan.mesh.device_type == "cuda":
        flow.boxing.nccl.set_fusion_threshold_mbytes(cfg.train.nccl_fusion_threshold_mb)
        flow.boxing.nccl.set_fusion_max_ops_num(cfg.train.nccl_fusion_max_ops)
        if cfg.train.rdma_enabled and plan.mesh.num_nodes > 1:
            flow.env.init_rdma()


def is_dry_run() -> bool:
    return _start.dry_run


def record_data(cfg: Any, loaders: Mapping[str, Any]) -> None:
    """Add the data's fingerprints to the run's record, and warn of what differs from the earlier run's."""
    if not parallel.is_main_process():
        return
    record = provenance.run_record(
        {name: fingerprint(loader.dataset) for name, loader in loaders.items() if hasattr(loader, "dataset")}
    )
    if os.path.isdir(cfg.train.output_dir) and not _start.dry_run:
        provenance.write_record(cfg.train.output_dir, record, _start.record_name)
    for difference in provenance.differences(_start.earlier_record, record) if _start.earlier_record else ():
        logger.warning("This run may differ from the earlier one. %s", difference)


def _take_folder(folder: Path, cfg: Any, values: Mapping[str, Any]) -> None:
    parallel.on_main(lambda: run_folder.claim(folder))
    moved_to = None
    if not _start.resume and not _start.eval_only:
        moved_to = parallel.on_main(lambda: run_folder.set_aside_earlier_run(folder, cfg))
    if moved_to:  # rank 0 has repointed the paths into it
        for key, (_, path) in parallel.on_main(lambda: differing(values, as_saved(cfg))).items():
            OmegaConf.update(cfg, key, path)
    folder.mkdir(parents=True, exist_ok=True)
    setup_logger(str(folder), parallel.get_rank())
    if moved_to:
        logger.info("The earlier run in %s has moved to %s.", folder, moved_to)


def _record_run(folder: Path, cfg: Any, plan: RunPlan) -> list[str]:
    """Write config.yaml and run.json, and return any warnings. Only scoring a run leaves its config alone."""
    if not parallel.is_main_process():
        return []
    continues = (_start.resume or _start.eval_only) and (folder / "config.yaml").exists()
    if continues:
        _start.record_name = run_folder.unused_name(folder, "run", "json")
    warnings = [] if continues and _start.eval_only else save_config(cfg, plan, folder)
    provenance.write_record(folder, provenance.run_record({}), _start.record_name)
    return warnings
