"""libai train CONFIG N [--resume | --eval-only | --fast-dev-run | --dry-run] [key=value ...]"""

import argparse
import shlex

from libai.config.arguments import add_run_arguments
from libai.config.shipped import find_file
from libai.launch import launch


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai train",
        usage=__doc__,
        description="Train a config on N ranks. NODE, NODE_RANK, ADDR and PORT spread it over several hosts.",
        epilog="example: libai train gpt_quickstart.py 2 train.train_iter=100",
    )
    parser.add_argument(
        "config", metavar="CONFIG", help="a Python config, a run's config.yaml, or a shipped recipe"
    )
    parser.add_argument("nproc", metavar="N", help="ranks on this host")
    add_run_arguments(parser)
    options = parser.parse_intermixed_args(argv)
    flags = [f"--{name.replace('_', '-')}" for name, value in vars(options).items() if value is True]
    args = ["--config-file", find_file(options.config), *flags, *options.opts]
    return launch("libai.engine.main:main", args, options.nproc, shlex.join(["libai", "train", *argv]))
