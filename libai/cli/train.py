"""libai train CONFIG N [--resume | --eval-only | --fast-dev-run] [key=value ...]"""

import argparse
import shlex

from libai.launch import launch


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai train",
        usage=__doc__,
        description="Train a config on N ranks. NODE, NODE_RANK, ADDR and PORT spread it over several hosts.",
        epilog="example: libai train configs/gpt_quickstart.py 2 train.train_iter=100",
    )
    parser.add_argument("config", metavar="CONFIG", help="a Python config, or a run's config.yaml")
    parser.add_argument("nproc", metavar="N", help="ranks on this host")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="flags, then overrides")
    options = parser.parse_args(argv)
    args = ["--config-file", options.config, *options.rest]
    return launch("libai.engine.main:main", args, options.nproc, shlex.join(["libai", "train", *argv]))
