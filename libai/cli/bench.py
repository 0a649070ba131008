"""libai bench train JOB.json, and libai bench checkpoint SCENARIOS.yaml"""

import argparse
import os
from functools import partial
from pathlib import Path

from libai.errors import ConfigError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai bench",
        description="Run a benchmark on this host.",
        epilog="example: libai bench train gpt_mock.json",
    )
    benchmarks = parser.add_subparsers(metavar="BENCHMARK", required=True)
    train = benchmarks.add_parser(
        "train",
        help="time the trainer on a job",
        description="Run the trainer on a job, and write a result that InfiniMetrics' tools read.",
        epilog="example: libai bench train gpt_mock.json",
    )
    train.add_argument("job", metavar="JOB.json", help="a job file, a shipped one's name, or the JSON itself")
    train.set_defaults(run=_train)
    checkpoint = benchmarks.add_parser(
        "checkpoint",
        help="time saving and loading under each parallel strategy",
        description="Time saving and loading on CPU ranks of this host, and write results.csv.",
        epilog="example: libai bench checkpoint checkpoint.yaml --name smoke",
    )
    checkpoint.add_argument("scenarios", metavar="SCENARIOS.yaml", help="a file, or a shipped one's name")
    checkpoint.add_argument("--name", action="append", default=[], help="run only this scenario; repeatable")
    checkpoint.add_argument(
        "--output-dir",
        metavar="DIR",
        type=Path,
        default="output/bench/checkpoint",
        help="default: %(default)s",
    )
    checkpoint.add_argument(
        "--checkpoint-dir", metavar="URL", help="the path or fsspec URL to time; default: DIR"
    )
    checkpoint.set_defaults(run=_checkpoint)
    options = parser.parse_args(argv)
    if (hosts := os.environ.get("NODE", "").strip()) not in ("", "1"):
        raise ConfigError(f"NODE={hosts}, but the benchmarks run on one host. Unset it.")
    return options.run(options)


def _train(options: argparse.Namespace) -> int:
    from libai.bench.train.run import run_job
    from libai.launch import supervise

    return run_job(options.job, partial(supervise, heals=False))


def _checkpoint(options: argparse.Namespace) -> int:
    from libai.bench.checkpoint.run import Benchmark
    from libai.bench.checkpoint.scenarios import read_scenarios
    from libai.config.shipped import find_file
    from libai.launch import launch

    cases, storage_options = read_scenarios(Path(find_file(options.scenarios, "bench")), options.name)
    start = partial(launch, heals=False)
    return Benchmark(start, options.output_dir, options.checkpoint_dir, storage_options).run(cases)
