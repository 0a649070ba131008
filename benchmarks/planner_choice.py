"""Is the planner's first choice within 10% of the fastest layout that is measured? Run this on a quiet machine.

For each model it times, on 2 ranks, the planner's best layout on each mesh and some that a user might try. The
layouts make one update each in turn, and are compared within each round, so a drift of the machine's speed cancels.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from omegaconf import DictConfig

from benchmarks.measure import alternating, print_header, print_row
from benchmarks.planner_memory import DEEPSEEK, write_config
from libai.config import LazyConfig
from libai.engine.startup import check_sections
from libai.planner.answer import best_records, search_for
from libai.planner.machine import Machine
from libai.planner.measure import measure_this_host
from libai.planner.survey import survey


def gpt(width: int, heads: int, vocabulary: int) -> dict[str, int]:
    sizes = dict(hidden_size=width, ffn_hidden_size=4 * width, num_attention_heads=heads)
    return dict(sizes, hidden_layers=4, vocab_size=vocabulary, max_seq_length=256)


LLAMA = dict(hidden_layers=6, hidden_size=384, intermediate_size=1024, num_attention_heads=6)
LLAMA |= dict(num_key_value_heads=2, vocab_size=4096)
MIXTURE = DEEPSEEK | dict(hidden_size=256, intermediate_size=768, expert_intermediate_size=256)
# The file in configs/common/models, its sizes, the length of a row, and the global batch.
MODELS = {
    "narrow GPT": ("gpt", gpt(128, 4, 256), 64, 16),
    "GPT, many tokens": ("gpt", gpt(256, 4, 2048), 256, 8),
    "GPT, few tokens": ("gpt", gpt(768, 12, 1024), 32, 4),
    "Llama": ("llama", LLAMA, 128, 4),
    "DeepSeek": ("deepseek_v3", MIXTURE, 128, 8),
}
USED_FOR_CONSTANTS = "narrow GPT", "GPT, many tokens", "GPT, few tokens"
RANKS, WARM_UP_ROUNDS = 2, 2
OTHERS = [
    ["train.dist.data_parallel_size=2", "train.zero_optimization.enabled=False"],
    ["train.dist.data_parallel_size=2", "train.zero_optimization.enabled=False", "graph.enabled=False"],
    ["train.dist.data_parallel_size=2", "train.zero_optimization.enabled=True"],
    ["train.dist.tensor_parallel_size=2", "train.dist.sequence_parallel=True"],
    ["train.dist.pipeline_parallel_size=2", "train.dist.pipeline_schedule=zero_bubble"],
    ["train.dist.pipeline_parallel_size=2", "train.dist.pipeline_schedule=1f1b"],
]


def planned(config: Path, options: list[str], length: int, machine: Machine) -> dict[str, dict]:
    """What `libai plan --json` prints, by layout, with the first choice first."""

    def loaded(overrides: list[str]) -> DictConfig:
        cfg = LazyConfig.apply_overrides(LazyConfig.load(config), overrides)
        check_sections(cfg, trains=True)
        return cfg

    model, records = survey(loaded(options), length), []
    for other in [], *OTHERS:
        cfg = loaded(options + other)
        records += best_records(
            search_for(cfg, options + other, model, machine, RANKS), cfg, 1 if other else 9
        )
    return {record["layout"]: record for record in records}


def over_the_fastest(timed: dict[str, list[float]]) -> dict[str, float]:
    """Each layout's time as a multiple of the fastest one's: the median of their ratios in a round."""

    def ratio(layout: str, other: str) -> float:
        return statistics.median(a / b for a, b in zip(timed[layout], timed[other], strict=True))

    return {layout: max(ratio(layout, other) for other in timed) for layout in timed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="about how long each model is timed")
    parser.add_argument("--only", default="", help="the models whose name has this in it")
    args = parser.parse_args()
    machine, missed = measure_this_host("cpu"), []
    print_header(
        "Model",
        "Constants",
        "Layout, the first choice first",
        "Planned ms",
        "Measured ms",
        "Over the fastest",
    )
    for name, (family, sizes, length, batch) in MODELS.items():
        if args.only not in name:
            continue
        with tempfile.TemporaryDirectory() as folder:
            config = write_config(folder, family, sizes, length)
            records = planned(config, [f"train.global_batch_size={batch}"], length, machine)
            rounds = max(round(args.seconds / sum(record["step_seconds"] for record in records.values())), 5)
            settings = {layout: record["overrides"] for layout, record in records.items()}
            timed = alternating(RANKS, WARM_UP_ROUNDS + rounds, settings, RANKS, config)
        timed = {layout: seconds[WARM_UP_ROUNDS:] for layout, seconds in timed.items()}
        ratios, group = over_the_fastest(timed), "used" if name in USED_FOR_CONSTANTS else "held out"
        for layout, record in records.items():
            figures = (f"{1e3 * s:.0f}" for s in (record["step_seconds"], statistics.median(timed[layout])))
            print_row(name, group, layout, *figures, f"{ratios[layout] - 1:+.0%}")
        if ratios[next(iter(records))] > 1.1:
            missed.append(name)
    if missed:
        sys.exit(f"The first choice is more than 10% slower than the fastest for: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
