"""Each schedule on 2 ranks of one core each: step time, idle share and memory, beside the simulator and PyTorch."""

import argparse
import statistics
from collections import defaultdict

from benchmarks.measure import ours, peer, print_header, print_row, sizes
from libai.pipeline import Costs, build_schedule, schedule_names, simulate

MODEL = 4, 512, 8, 256, 256  # a small vocabulary keeps the stages balanced
ROWS, WARM_UP = 2, 2


def mean_seconds(trace: list[dict], kinds: str) -> float:
    return statistics.mean(e["dur"] for e in trace if any(kind in e["name"] for kind in kinds)) / 1e6


def idle_share(trace: list[dict]) -> float:
    span = max(e["ts"] + e["dur"] for e in trace) - min(e["ts"] for e in trace)
    return 1 - sum(e["dur"] for e in trace) / (2 * span)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", help="the Python of an environment that has PyTorch")
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    count = args.micro_batches
    options = [
        f"train.global_batch_size={count * ROWS}",
        f"train.num_accumulation_steps={count}",
        "train.dist.pipeline_parallel_size=2",
    ]
    # Tracing makes each action finish before the next starts, so the traced update is not timed.
    eager = (
        "graph.enabled=False",
        f"train.train_iter={args.steps + 1}",
        f"train.dist.pipeline_trace_iter={args.steps}",
    )

    seconds, traces, peaks = defaultdict(list), defaultdict(list), {}
    for _ in range(args.rounds):
        for name in schedule_names():
            ranks = ours(2, sizes(*MODEL), *options, *eager, f"train.dist.pipeline_schedule={name}", cores=2)
            seconds[name] += ranks[0]["seconds"][WARM_UP:-1]
            traces[name].append(ranks[0]["trace"])
            peaks[name] = max(rank["peak_mib"] for rank in ranks)
        ranks = ours(2, sizes(*MODEL), *options, f"train.train_iter={args.steps}", cores=2)
        seconds["1f1b, as a graph"] += ranks[0]["seconds"][WARM_UP:]
        for name in ("1f1b", "dualpipev") if args.torch_python else ():
            arguments = name, count, args.steps, count * ROWS, *MODEL
            seconds[f"PyTorch {name}"] += peer(args.torch_python, "torch_pipeline.py", *arguments, cores=2)[
                WARM_UP:
            ]
    # With next to no tokens, the peak is all that is not activations.
    bare = ours(
        2, sizes(*MODEL[:3], 2, MODEL[4]), *options, "graph.enabled=False", "train.train_iter=3", cores=2
    )
    floor = max(rank["peak_mib"] for rank in bare)

    plain, split = (sum(traces[name], []) for name in ("1f1b", "zero_bubble"))
    costs = Costs(
        forward=mean_seconds(plain, "F"), backward=mean_seconds(plain, "B"), weight=mean_seconds(split, "W")
    )
    print(f"Measured costs: F {costs.forward:.3f} s, B {costs.backward:.3f} s, W {costs.weight:.3f} s\n")
    predicted = {name: simulate(build_schedule(name, 2, count), costs, blocking=True) for name in traces}
    columns = "Time saved", "Predicted", "Idle", "Predicted", "Activations, MiB", "Predicted, micro-batches"
    print_header("Schedule", "ms a step", "Quartiles", *columns)
    for name, steps in seconds.items():
        low, median, high = statistics.quantiles(steps)
        row = [name, f"{median * 1e3:.0f}", f"{low * 1e3:.0f}-{high * 1e3:.0f}"]
        row.append(f"{1 - median / statistics.median(seconds['1f1b']):.1%}")
        if run := predicted.get(name):
            row += [
                f"{1 - run.end_time / predicted['1f1b'].end_time:.1%}",
                f"{statistics.median(map(idle_share, traces[name])):.1%}",
                f"{run.idle_share:.1%}",
                f"{peaks[name] - floor:.0f}",
                f"{max(run.peak_activations):g}",
            ]
        print_row(*row, *[""] * (9 - len(row)))


if __name__ == "__main__":
    main()
