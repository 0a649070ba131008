"""python -m libai.launch --nproc N script.py [args ...]"""

import argparse
import shlex
import sys

from libai.launch import launch


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m libai.launch",
        description="Run a script on N ranks. NODE, NODE_RANK, ADDR and PORT spread it over several hosts.",
    )
    parser.add_argument("--nproc", default="1", metavar="N", help="ranks on this host (default: 1)")
    parser.add_argument("script", help="a Python file, or module:function")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    return launch(options.script, options.args, options.nproc, shlex.join(sys.orig_argv))


if __name__ == "__main__":
    sys.exit(main())
