"""libai export CHECKPOINT_OR_RUN OUT [--config FILE] [--labels NAME ...]"""

import argparse
from pathlib import Path

from libai.launch.bootstrap import use_ranks_import_path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai export",
        description="Write a checkpoint, saved under any layout, as a folder that transformers loads.",
        epilog="example: libai export output/gpt_quickstart exported",
    )
    parser.add_argument("source", metavar="CHECKPOINT_OR_RUN", help="a run stands for its newest checkpoint")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--config", metavar="FILE", help="default: config.yaml in or beside the source")
    parser.add_argument("--labels", metavar="NAME", nargs="+", help="default: the training set's label names")
    options = parser.parse_args(argv)

    use_ranks_import_path()
    from libai.hub.export import check_destination, save_pretrained
    from libai.hub.runs import open_run

    check_destination(options.out)
    run = open_run(options.source, options.config)
    theirs = save_pretrained(run.model, options.out, run.tokenizer, options.labels)
    tokenizer = "" if run.tokenizer is None else " and its tokenizer"
    print(f"Wrote {run.checkpoint} to {options.out}, as a {theirs}{tokenizer}.")
    return 0
