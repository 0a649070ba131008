"""libai report RUN [RUN ...] [--output FILE]"""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai report",
        description="Plot runs on one self-contained HTML page, with the config keys in which they differ.",
        epilog="example: libai report output/small output/large",
    )
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="an output folder, also of a live or crashed run"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, default="report.html", help="default: %(default)s"
    )
    options = parser.parse_intermixed_args(argv)

    from libai.report import write_report

    write_report(options.runs, options.output)
    print(f"Wrote {options.output}")
    return 0
