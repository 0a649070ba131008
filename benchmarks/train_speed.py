"""Tokens per second of a whole trainer step, beside PyTorch at its best on the same cores."""

import argparse
import contextlib
import statistics
import sys

from benchmarks.measure import HERE, Stepper, print_header, print_row
from benchmarks.workloads import PRODUCT_SIDE, PRODUCTS, WORKLOADS

# Keep freed memory, and ask for huge pages, as our own allocator does.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000", "THP_MEM_ALLOC_ENABLE": "1"}
MEMORY_OF = "LiBai graph", "LiBai eager", "PyTorch eager"
Seconds = dict[str, list[float]]


def start_ours(
    stack: contextlib.ExitStack, name: str, cores: int, mode: str, *options: str, ranks: int = 1
) -> Stepper:
    launch = sys.executable, "-m", "libai.launch", "--nproc", ranks, HERE / "stepping_rank.py", name
    arguments = f"graph.enabled={mode == 'graph'}", *options
    return stack.enter_context(Stepper(lambda folder: [*launch, folder, *arguments], cores, ranks))


def start_peer(
    stack: contextlib.ExitStack, python: str, name: str, cores: int, env: dict, ranks: int = 1
) -> Stepper:
    script = python, HERE / "peers" / "torch_steps.py", name
    return stack.enter_context(Stepper(lambda folder: [*script, folder, ranks], cores, ranks, env))


def alternate(
    turns: dict[str, tuple[Stepper, str]], args: argparse.Namespace
) -> tuple[Seconds, dict[str, float]]:
    """The seconds of each one's steps after two that warm up, and the peak memory of those two."""
    seconds: Seconds = {name: [] for name in turns}
    peaks = {}
    for name, (stepper, word) in turns.items():
        stepper.turn(word)
        peak = stepper.turn(word)["peak_mib"]
        if name in MEMORY_OF:  # the others share a process with a compiler, or keep what they free
            peaks[name] = peak
    while len(seconds[name]) < args.rounds or sum(map(sum, seconds.values())) < args.seconds:
        for name, (stepper, word) in turns.items():
            seconds[name].append(stepper.turn(word)["seconds"])
    return seconds, peaks


def speed(own: list[float], other: list[float]) -> float:
    """How many times as fast `own` is, round by round."""
    return statistics.median(b / a for a, b in zip(own, other, strict=True))


def times(steps: list[float]) -> str:
    low, median, high = (1e3 * value for value in statistics.quantiles(steps, method="inclusive"))
    return f"{median:,.0f} ({low:,.0f}-{high:,.0f})"


def one_rank(name: str, cores: int, args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        turns = {
            f"LiBai {mode}": (start_ours(stack, name, cores, mode), "step") for mode in ("graph", "eager")
        }
        if args.amp:
            turns["LiBai AMP"] = start_ours(stack, name, cores, "graph", "train.amp.enabled=True"), "step"
        turns["product"] = turns["LiBai eager"][0], "product"
        for suffix, env in ("", {}), (", malloc", MALLOC):
            peer = start_peer(stack, args.torch_python, name, cores, env)
            turns.update({f"PyTorch {mode}{suffix}": (peer, mode) for mode in ("eager", "compiled")})
        seconds, peaks = alternate(turns, args)
    workload = WORKLOADS[name]
    floor = [s * workload.operations() / (2 * PRODUCTS * PRODUCT_SIDE**3) for s in seconds.pop("product")]
    best = min((steps for who, steps in seconds.items() if who.startswith("PyTorch")), key=statistics.median)
    for who, steps in seconds.items():
        ratios = (
            f"{speed(steps, seconds['PyTorch eager']):.2f}",
            f"{speed(steps, best):.2f}",
            f"{speed(steps, floor):.0%}",
        )
        rate = f"{workload.batch * workload.length / statistics.median(steps):,.0f}"
        print_row(name, cores, who, times(steps), rate, *ratios, f"{peaks[who]:,.0f}" if who in peaks else "")


def two_ranks(name: str, args: argparse.Namespace) -> None:
    """Each rank has one core and the workload's batch."""
    with contextlib.ExitStack() as stack:
        turns = {}
        for ranks in 2, 1:
            for mode in "graph", "eager":
                turns[f"LiBai {mode}, {ranks}"] = start_ours(stack, name, ranks, mode, ranks=ranks), "step"
        for suffix, env in ("", {}), (", malloc", MALLOC):
            peer = start_peer(stack, args.torch_python, name, 2, env, ranks=2)
            turns.update({f"PyTorch DDP {mode}{suffix}": (peer, mode) for mode in ("eager", "compiled")})
        seconds, _ = alternate(turns, args)
    best = min((steps for who, steps in seconds.items() if who.startswith("PyTorch")), key=statistics.median)
    for who, steps in seconds.items():
        if not who.endswith(", 1"):
            gain = f"{2 * speed(steps, seconds[who[:-1] + '1']):.2f}" if who.endswith(", 2") else ""
            print_row(name, who.removesuffix(", 2"), times(steps), f"{speed(steps, best):.2f}", gain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", required=True, help="the Python of an environment that has PyTorch")
    parser.add_argument("--work", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--data-parallel", nargs="*", choices=WORKLOADS, default=["gpt-256"])
    parser.add_argument("--amp", action="store_true", help="time mixed precision too")
    parser.add_argument("--rounds", type=int, default=3, help="at least")
    parser.add_argument("--seconds", type=float, default=20, help="at least, for each group of rows")
    args = parser.parse_args()
    ratios = "To default PyTorch", "To its best", "Share of GEMM rate"
    print_header("Work", "Cores", "Trainer", "ms a step (quartiles)", "Tokens/s", *ratios, "Peak MiB")
    for name in args.work:
        for cores in args.cores:
            one_rank(name, cores, args)
    print()
    print_header("Work", "Two ranks of", "ms a step (quartiles)", "To the best DDP", "To one rank")
    for name in args.data_parallel:
        two_ranks(name, args)


if __name__ == "__main__":
    main()
