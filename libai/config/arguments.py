"""The command line that every training script shares."""

import argparse
from typing import Any

_EXAMPLES = """examples:
  bash train.sh tools/train_net.py configs/gpt_quickstart.py 2
  bash train.sh tools/train_net.py configs/gpt_quickstart.py 2 optim.lr=3e-4 --resume
"""


class _Parser(argparse.ArgumentParser):
    """Takes flags before, between and after the overrides."""

    _intermixing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse's intermixed parsing calls this method again for each of its two passes.
        if self._intermixing:
            return super().parse_known_args(args, namespace)
        self._intermixing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._intermixing = False


def default_argument_parser(epilog: str | None = None) -> argparse.ArgumentParser:
    """A parser for the config file, the run's mode and `key=value` overrides. Scripts may add to it."""
    parser = _Parser(epilog=epilog or _EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--config-file", default="", metavar="FILE", help="a .py config, or a run's config.yaml"
    )
    add_run_arguments(parser)
    return parser


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--resume", action="store_true", help="go on from the output folder's last checkpoint"
    )
    parser.add_argument("--eval-only", action="store_true", help="evaluate without training")
    parser.add_argument("--fast-dev-run", action="store_true", help="train 20 iterations, to try a config")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the plan and try one batch, writing nothing"
    )
    parser.add_argument(
        "opts", nargs="*", default=[], metavar="key=value", help="overrides; +key=value adds a new key"
    )
