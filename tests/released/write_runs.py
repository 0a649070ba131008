"""Writes the stored runs. README.md in this folder says how to start it, and with which LiBai."""

import shutil
import sys
from pathlib import Path

from libai.config import LazyConfig, default_argument_parser
from libai.engine import DefaultTrainer, default_setup
from libai.utils import distributed as dist

# An epoch has 4 updates, so the checkpoint lies within the first and the run ends within the second.
COMMON = [
    "train.train_iter=6",
    "train.checkpointer.period=3",
    "train.warmup_ratio=0.3",
    "train.evaluation.enabled=True",
    "train.evaluation.eval_period=3",
    "dropout.p=0.1",
]
RUNS = {
    "gpt": ["model.cfg.hidden_layers=2", "model.cfg.hidden_size=16", "model.cfg.ffn_hidden_size=24"],
    "llama": ["graph.enabled=False", "train.zero_optimization={enabled:True,stage:3}"],
    "bert": ["graph.enabled=False", "train.num_accumulation_steps=2"],
    "t5": ["graph.enabled=False", "train.activation_checkpoint.enabled=True"],
    "vit": ["train.num_accumulation_steps=2"],
}
CHECKPOINT = "model_0000002"

destination, *names = sys.argv[1:]
for name in names:
    cfg = LazyConfig.load(f"tests/tiny/{name}.py")
    cfg.optim = LazyConfig.load("tests/tiny/gpt.py").optim  # AdamW with clipping, where the others have SGD
    folder = Path("output", name)
    LazyConfig.apply_overrides(cfg, [*COMMON, *RUNS[name], f"train.output_dir={folder}"])
    default_setup(cfg, default_argument_parser().parse_args([]))
    DefaultTrainer(cfg).train()
    if dist.is_main_process():
        shutil.copytree(folder / CHECKPOINT, Path(destination, name, CHECKPOINT))
        for file in "config.yaml", "metrics.json":
            shutil.copy(folder / file, Path(destination, name))
