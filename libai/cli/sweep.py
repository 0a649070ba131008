"""libai sweep CONFIG N --over KEY=A,B [--over ...] [--script FILE] [key=value ...]"""

import argparse

from libai.config.shipped import find_file
from libai.errors import ConfigError
from libai.launch import supervise
from libai.launch.settings import read_settings


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai sweep",
        usage=__doc__,
        description="Train a config on every combination of some values, each in a folder under train.output_dir.",
        epilog="example: libai sweep gpt_quickstart.py 2 --over optim.lr=1e-3,3e-3 --over train.seed=1,2",
    )
    parser.add_argument(
        "config", metavar="CONFIG", help="a Python config, a run's config.yaml, or a shipped recipe"
    )
    parser.add_argument("nproc", metavar="N", help="ranks of each run")
    parser.add_argument(
        "--over", action="append", required=True, metavar="KEY=A,B", help="a key and its values"
    )
    parser.add_argument(
        "--script", metavar="FILE", help="a training script of your own, which takes --config-file"
    )
    parser.add_argument("opts", nargs="*", default=[], metavar="key=value", help="overrides for all points")
    options = parser.parse_intermixed_args(argv)

    from libai.sweep.grid import points_of
    from libai.sweep.run import DEFAULT_SCRIPT, run_sweep

    points = points_of(options.over, options.opts)
    if read_settings(options.script or DEFAULT_SCRIPT, [], options.nproc, "").hosts > 1:
        raise ConfigError("A sweep runs on one host. Give each host a part of the grid, with NODE=1.")
    start = lambda script, args, command: supervise(script, args, options.nproc, command)
    return run_sweep(find_file(options.config), options.nproc, points, options.opts, start, options.script)
