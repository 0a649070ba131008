"""libai bench checkpoint SCENARIOS.yaml [--name NAME] [--output-dir DIR] [--checkpoint-dir URL]"""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="libai bench", description="Run a benchmark.")
    benchmarks = parser.add_subparsers(metavar="BENCHMARK", required=True)
    checkpoint = benchmarks.add_parser(
        "checkpoint",
        help="time saving and loading under each parallel strategy",
        description="Time saving and loading on CPU ranks of this host, and write results.csv.",
        epilog="example: libai bench checkpoint configs/bench/checkpoint.yaml --name smoke",
    )
    checkpoint.add_argument("scenarios", metavar="SCENARIOS.yaml", type=Path)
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
    return options.run(options)


def _checkpoint(options: argparse.Namespace) -> int:
    from libai.bench.checkpoint.run import Benchmark
    from libai.bench.checkpoint.scenarios import read_scenarios
    from libai.launch import launch

    cases, storage_options = read_scenarios(options.scenarios, options.name)
    return Benchmark(launch, options.output_dir, options.checkpoint_dir, storage_options).run(cases)
