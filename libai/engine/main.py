"""What `tools/train_net.py` and `libai train` do on each rank."""

import json
import logging
import math
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from libai import parallel
from libai.config import LazyConfig, default_argument_parser
from libai.data.classes import match_classes
from libai.data.seeding import seed_generators
from libai.engine.default import DefaultTrainer, build_checkpointer, builds_own_graph
from libai.engine.harness import harness_evaluation, has_tasks
from libai.engine.planning import plan_for_trainer
from libai.engine.run_start import start_of
from libai.engine.startup import default_setup
from libai.errors import ConfigError
from libai.evaluation import flatten_results_dict
from libai.hub.pretrained import Origin
from libai.hub.run_model import seeded_model, weights_to_load
from libai.runtime import flow

logger = logging.getLogger(__name__)


def main(args: Any = None, trainer_class: type[DefaultTrainer] = DefaultTrainer) -> None:
    args = args or default_argument_parser().parse_args()
    sys.dont_write_bytecode |= getattr(args, "dry_run", False)  # no __pycache__ beside the user's code
    flow.manual_seed(0)  # A module that the config builds gets the same weights on every rank and in a rerun.
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    default_setup(cfg, args)
    if args.eval_only:
        evaluate(cfg, args.resume, trainer_class)
    else:
        trainer_class(cfg).train()


def evaluate(cfg: DictConfig, resume: bool, trainer_class: type[DefaultTrainer]) -> None:
    """Score saved weights on `dataloader.test` and the harness's tasks, and add the results to eval_metrics.json."""
    start_of(cfg).cancel_commit_at_exit()
    plan = plan_for_trainer(cfg, builds_own_graph(trainer_class))
    seed_generators("data", cfg.train.seed)
    tokenizer = trainer_class.build_tokenizer(cfg)
    test_loaders = trainer_class.build_test_loader(cfg, tokenizer)
    if not test_loaders and not has_tasks(cfg):
        raise ConfigError("--eval-only needs a dataloader.test, and the config has none.")
    model = seeded_model(trainer_class.build_model, cfg)
    score_tasks = harness_evaluation(cfg, model, tokenizer)
    checkpointer = build_checkpointer(cfg, model)
    checkpointer.loads_attributes = True
    checkpointer.loads_average = bool(cfg.train.ema.enabled and cfg.train.ema.evaluate)
    if resume and checkpointer.has_checkpoint() or cfg.train.load_weight:
        checkpointer.resume_or_load(weights_to_load(cfg), resume=resume)
    elif not resume and isinstance(origin := getattr(model, "pretrained", None), Origin) and not origin.new:
        logger.info("Scoring %s as published. For a run's own weights, pass --resume.", origin.files.name)
    elif not cfg.train.evaluation.allow_initial_weights:
        raise ConfigError(
            "--eval-only has no weights to score. Set train.load_weight to a checkpoint, or pass --resume in a "
            "folder that has one. To score the model as it is built, set train.evaluation.allow_initial_weights=True."
        )
    match_classes(model, None, test_loaders)
    if plan.use_graph:
        model = trainer_class.build_graph(cfg, model, is_train=False)
    results = flatten_results_dict({**trainer_class.test(cfg, test_loaders, model), **score_tasks()})
    start_of(cfg).commit()
    if parallel.is_main_process():
        row = {key: float(value) if math.isfinite(value) else None for key, value in results.items()}
        with Path(cfg.train.output_dir, "eval_metrics.json").open("a", encoding="utf-8") as file:
            print(json.dumps(row, sort_keys=True), file=file)
