"""libai plan CONFIG N [--machine NAME_OR_FILE] [--json] [key=value ...]"""

import argparse
import contextlib
import json
import sys

from libai.config.shipped import find_file
from libai.launch.bootstrap import use_ranks_import_path


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 2**24:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**24}")
    return int(text)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai plan",
        usage=__doc__,
        description="Estimate the fastest layouts that fit, without starting ranks or allocating the model.",
        epilog="example: libai plan gpt_quickstart.py 2",
    )
    parser.add_argument(
        "config", metavar="CONFIG", help="a Python config, a run's config.yaml, or a shipped recipe"
    )
    parser.add_argument("ranks", metavar="N", type=_count, help="the ranks on all hosts together")
    parser.add_argument(
        "--machine",
        metavar="NAME_OR_FILE",
        help="a100, or a machine file; by default this host's CPU is measured",
    )
    parser.add_argument("--save-machine", metavar="FILE", help="also write the machine's figures there")
    parser.add_argument("--length", type=_count, help="tokens in a sample, if the config does not tell")
    parser.add_argument("--top", type=_count, default=3, help="how many layouts to print (default: 3)")
    parser.add_argument("--json", action="store_true", help="print a list of records, the best first")
    parser.add_argument(
        "opts",
        nargs="*",
        default=[],
        metavar="key=value",
        help="overrides; a layout's key given here is not searched",
    )
    options = parser.parse_intermixed_args(argv)

    from libai.config import LazyConfig
    from libai.engine.startup import check_sections
    from libai.planner.answer import as_text, best_records, search_for
    from libai.planner.machine import read_machine, write_machine
    from libai.planner.measure import measure_this_host
    from libai.planner.survey import survey

    use_ranks_import_path()  # so that the config's imports mean the same as in training
    with contextlib.redirect_stdout(sys.stderr):  # what a user's code prints is no part of the JSON
        cfg = LazyConfig.apply_overrides(LazyConfig.load(find_file(options.config)), options.opts)
        warnings = check_sections(cfg, trains=True)
        machine = (
            read_machine(options.machine)
            if options.machine
            else measure_this_host(cfg.train.dist.device_type)
        )
        if options.save_machine:
            write_machine(machine, options.save_machine)
        model = survey(cfg, options.length)
        for note in (*warnings, *model.notes):
            print(note)
    search = search_for(cfg, options.opts, model, machine, options.ranks)
    records = best_records(search, cfg, options.top)
    print(json.dumps(records, indent=2) if options.json else as_text(search, records))
    return 0
