"""The planner's memory for the fullest rank, against runs on this CPU or on the stand-in GPU of tests/cuda."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import HERE, print_header, print_row, run
from tests.cuda import stand_in

CONFIG = """
from benchmarks.gpt import dataloader, graph, optim, train
from configs.common.models.{family} import pretrain_model as model
model.cfg.update({sizes})
dataloader["train"].dataset.length = {length}
"""
LLAMA = dict(hidden_layers=4, hidden_size=768, intermediate_size=2048, num_attention_heads=12)
GPT = dict(hidden_layers=6, hidden_size=640, ffn_hidden_size=2560, num_attention_heads=10, vocab_size=4096)
GPT2 = dict(hidden_layers=12, hidden_size=768, ffn_hidden_size=3072, num_attention_heads=12, vocab_size=50304)
DEEPSEEK = dict(
    hidden_layers=4, hidden_size=512, intermediate_size=1536, num_attention_heads=8, vocab_size=4096
)
DEEPSEEK |= dict(
    query_rank=192, key_value_rank=128, plain_head_size=32, rotary_head_size=16, value_head_size=64
)
DEEPSEEK |= dict(dense_layers=1, num_experts=16, expert_intermediate_size=512, experts_per_token=2)
DEEPSEEK |= dict(num_expert_groups=4, groups_per_token=2)
LARGE_LLAMA = dict(hidden_layers=8, hidden_size=2048, intermediate_size=5632, num_attention_heads=16)
# The file in configs/common/models, its sizes, and the length of a row.
MODELS = {
    "GPT 32M": ("gpt", GPT, 256),
    "Llama 31M": ("llama", {**LLAMA, "num_key_value_heads": 4, "vocab_size": 8000}, 256),
    "DeepSeek 49M": ("deepseek_v3", DEEPSEEK, 256),
    "GPT-2 small": ("gpt", GPT2, 1024),
    "Llama 426M": ("llama", {**LARGE_LLAMA, "num_key_value_heads": 4, "vocab_size": 32000}, 2048),
}
# Model, ranks, micro-batch, accumulation, and the words of `overrides`. The constants were set on the first group.
CPU = {
    "used": [
        ("GPT 32M", 1, 4, 1, "eager"),
        ("GPT 32M", 1, 2, 2, "graph"),
        ("GPT 32M", 2, 1, 2, "eager zero=2"),
        ("GPT 32M", 2, 1, 2, "graph"),
        ("GPT 32M", 2, 1, 4, "graph pipeline=2"),
        ("DeepSeek 49M", 1, 4, 1, "eager"),
    ],
    "held out": [
        ("Llama 31M", 1, 4, 1, "graph"),
        ("Llama 31M", 1, 4, 1, "eager recompute"),
        ("Llama 31M", 2, 2, 1, "graph zero=1"),
        ("Llama 31M", 2, 2, 1, "eager zero=3"),
        ("Llama 31M", 2, 2, 1, "graph tensor=2"),
        ("Llama 31M", 2, 4, 1, "eager context=2"),
        ("Llama 31M", 2, 1, 4, "eager pipeline=2 schedule=zero_bubble"),
        ("GPT 32M", 2, 4, 1, "eager tensor=2 sequence"),
        ("DeepSeek 49M", 2, 2, 1, "eager expert=2"),
        ("DeepSeek 49M", 2, 1, 4, "eager pipeline=2 schedule=dualpipev"),
    ],
}
GPU = {
    "used": [
        ("GPT-2 small", 1, 4, 1, "graph amp"),
        ("GPT-2 small", 1, 4, 1, "eager amp"),
        ("GPT-2 small", 1, 8, 2, "eager amp recompute"),
        ("GPT-2 small", 2, 1, 2, "graph amp"),
        ("GPT-2 small", 2, 2, 4, "graph amp pipeline=2"),
        ("Llama 426M", 2, 4, 1, "graph amp recompute zero=1"),
    ],
    "held out": [
        ("Llama 426M", 1, 2, 1, "eager"),
        ("Llama 426M", 1, 2, 2, "graph amp"),
        ("Llama 426M", 2, 1, 2, "graph amp zero=2"),
        ("Llama 426M", 2, 2, 1, "eager amp zero=3"),
        ("Llama 426M", 2, 2, 1, "eager amp tensor=2"),
        ("Llama 426M", 2, 1, 4, "eager amp pipeline=2"),
    ],
}


def overrides(micro: int, steps: int, words: str) -> list[str]:
    """Every key that the planner searches, so that it has one layout to estimate."""
    said = dict((*word.split("="), "True")[:2] for word in words.split())
    axes = ("tensor", "context", "expert", "pipeline")
    return [
        f"train.train_micro_batch_size={micro}",
        f"train.num_accumulation_steps={steps}",
        f"graph.enabled={'graph' in said}",
        f"graph.required={'graph' in said}",
        f"train.amp.enabled={'amp' in said}",
        f"train.activation_checkpoint.enabled={'recompute' in said}",
        f"train.zero_optimization.enabled={'zero' in said}",
        f"train.zero_optimization.stage={said.get('zero', 1)}",
        f"train.dist.sequence_parallel={'sequence' in said}",
        f"train.dist.pipeline_schedule={said.get('schedule', '1f1b')}",
        *(f"train.dist.{axis}_parallel_size={said.get(axis, 1)}" for axis in axes),
    ]


def write_config(folder: str, family: str, sizes: dict, length: int) -> Path:
    (config := Path(folder, "config.py")).write_text(CONFIG.format(family=family, sizes=sizes, length=length))
    return config


def measured(config: Path, ranks: int, options: list[str], on_gpu: bool) -> int:
    launch = sys.executable, "-m", "libai.launch", "--nproc", ranks, HERE / "planned_rank.py"
    with tempfile.TemporaryDirectory() as folder:
        command = [*launch, "--config-file", config, f"train.output_dir={folder}", *options]
        return int(run(command, env=stand_in.environment() if on_gpu else None).split()[-1])


def planned(config: Path, ranks: int, options: list[str], on_gpu: bool, length: int) -> int:
    """On a GPU this leaves out the process's own share, which the stand-in does not count."""
    command = [
        sys.executable,
        "-m",
        "libai.cli",
        "plan",
        config,
        ranks,
        "--json",
        "--length",
        length,
        *options,
    ]
    best = json.loads(run(command + ["--machine", "a100"] * on_gpu))[0]
    return best["memory_bytes"] - on_gpu * best["memory_parts"]["process"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="on the stand-in GPU")
    args = parser.parse_args()
    print_header(
        "Model",
        "Ranks",
        "Micro-batch x accumulation",
        "Layout",
        "Constants",
        "Measured MiB",
        "Planned",
        "Error",
    )
    for group, cases in (GPU if args.gpu else CPU).items():
        for model, ranks, micro, steps, words in cases:
            with tempfile.TemporaryDirectory() as folder:
                case = write_config(folder, *MODELS[model]), ranks, overrides(micro, steps, words), args.gpu
                real, guess = measured(*case), planned(*case, MODELS[model][2])
            figures = f"{real / 2**20:,.0f}", f"{guess / 2**20:,.0f}", f"{guess / real - 1:+.0%}"
            print_row(model, ranks, f"{micro} x {steps}", words, group, *figures)


if __name__ == "__main__":
    main()
