"""The `libai` command. Each subcommand is a module with `main(argv) -> int`, imported only when used."""

import argparse
import importlib
import sys

import libai
from libai.errors import LibaiError
from libai.utils.failure import describe

# name -> (module, one line of help)
COMMANDS = {
    "train": ("libai.cli.train", "train or evaluate a config on N ranks"),
    "schedule": ("libai.cli.schedule", "print, check and simulate a pipeline schedule"),
    "bench": ("libai.cli.bench", "run a benchmark"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="libai", epilog="`libai COMMAND --help` describes a command.")
    parser.add_argument("--version", action="version", version=f"libai {libai.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    try:
        return importlib.import_module(module).main(argv[1:])
    except (LibaiError, KeyboardInterrupt) as error:
        message, code = describe(error)
        print(message, file=sys.stderr)
        return code
