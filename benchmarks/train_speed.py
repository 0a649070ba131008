"""Tokens per second of a whole trainer step, beside PyTorch eager on the same cores."""

import argparse
import statistics

from benchmarks.measure import ours, peer, print_header, print_row, sizes

MODEL = 4, 256, 4, 128, 8192  # layers, width, heads, length, vocabulary
BATCH, WARM_UP = 8, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", required=True, help="the Python of an environment that has PyTorch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    options = sizes(*MODEL), f"train.global_batch_size={BATCH}", f"train.train_iter={args.steps}"

    print_header("Cores", "Trainer", "ms a step", "Quartiles", "Tokens/s", "Ratio to PyTorch")
    for cores in 1, 2:
        seconds: dict[str, list[float]] = {"PyTorch eager": [], "LiBai graph": [], "LiBai eager": []}
        for _ in range(args.rounds):  # in alternation, so that a slow minute hits all alike
            steps = peer(args.torch_python, "torch_gpt.py", args.steps, BATCH, *MODEL, cores=cores)
            seconds["PyTorch eager"] += steps[WARM_UP:]
            for mode in "graph", "eager":
                (rank,) = ours(1, *options, f"graph.enabled={mode == 'graph'}", cores=cores)
                seconds[f"LiBai {mode}"] += rank["seconds"][WARM_UP:]
        for name, steps in seconds.items():
            low, median, high = statistics.quantiles(steps)
            ratio = statistics.median(seconds["PyTorch eager"]) / median
            spread, rate = f"{low * 1e3:.0f}-{high * 1e3:.0f}", f"{BATCH * MODEL[3] / median:,.0f}"
            print_row(cores, name, f"{median * 1e3:.0f}", spread, rate, f"{ratio:.2f}")


if __name__ == "__main__":
    main()
