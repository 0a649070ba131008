"""A rank's script: train each case of a JSON file in turn, so that many share one start-up."""

import json
import sys
from pathlib import Path

import numpy as np

from libai.config import LazyConfig, default_argument_parser
from libai.engine import DefaultTrainer, default_setup
from libai.inference import generate_ids
from libai.utils import distributed as dist
from tests.models.decoding import cached_scores

for folder, config, options in json.loads(Path(sys.argv[1]).read_text()):
    args = default_argument_parser().parse_args(
        ["--config-file", config, f"train.output_dir={folder}", *options]
    )
    cfg = LazyConfig.apply_overrides(LazyConfig.load(config), args.opts)
    default_setup(cfg, args)
    trainer = DefaultTrainer(cfg)
    trainer.train()
    results = {name: dist.tton(p) for name, p in trainer.model.state_dict().items()}
    if hasattr(trainer.model, "GPT_model"):
        results["sample"] = generate_ids(trainer.model, [[1]], 4, temperature=1.0, context=16)[0]
    elif hasattr(trainer.model, "next_scores"):
        results["sample"] = cached_scores(trainer.model)
    if dist.is_main_process():
        np.savez(Path(folder, "results.npz"), **results)
