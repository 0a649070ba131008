"""`libai schedule`: a pipeline schedule's timeline, bubble and memory, beside those of the others."""

import argparse
import gc
import shutil
from dataclasses import replace
from pathlib import Path

from libai.errors import ConfigError
from libai.launch.bootstrap import use_ranks_import_path
from libai.pipeline import Costs, Schedule, Simulation, schedule_names, simulate
from libai.pipeline.check import check_lists
from libai.pipeline.render import timeline_svg, timeline_text
from libai.pipeline.schedules import draft_schedule

# Ranks x micro-batches up to which placing every schedule's transfers takes a few seconds at most.
_QUICK = 2048
_COLUMNS = ("schedule", "stages", "time", "bubble", "idle", "peak activations", "blocking time")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="libai schedule", description="Print, check and simulate a pipeline schedule."
    )
    add = parser.add_argument
    add(
        "name", nargs="?", help=f"{', '.join(schedule_names())} or an import path; none prints only the table"
    )
    add("--ranks", type=int, required=True, metavar="R", help="pipeline ranks")
    add("--micro-batches", type=int, required=True, metavar="M", help="micro-batches per update")
    add("--chunks", type=int, default=2, help="stages per rank for interleaved (default 2)")
    add("--blocking", action="store_true", help="draw the runner's order, where a transfer stops both ranks")
    add("--svg", type=Path, metavar="FILE", help="also write the timeline as a picture")
    add = parser.add_argument_group("costs of one micro-batch on one rank's share of the model").add_argument
    add("-F", "--forward", type=float, default=1.0, metavar="T", help="default 1")
    add("-B", "--backward", type=float, metavar="T", help="W included; default twice F")
    add("-W", "--weight", type=float, metavar="T", help="weight gradients; default half of B")
    add("--transfer", type=float, default=0.0, metavar="T", help="one message between ranks; default 0")
    add("--pair", type=float, metavar="T", help="dualpipev's overlapped F&B; by default they run in turn")
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.svg and not args.name:
        parser.error("--svg needs the name of the schedule to draw")
    use_ranks_import_path()  # so that a schedule's import path means the same as in training
    backward = 2 * args.forward if args.backward is None else args.backward
    weight = backward / 2 if args.weight is None else args.weight
    costs = Costs(args.forward, backward, weight, args.transfer, args.pair)

    # A large table makes millions of tuples and no cycles; collecting would double its time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        _report(args, costs)
    finally:
        if collecting:
            gc.enable()
    return 0


def _report(args: argparse.Namespace, costs: Costs) -> None:
    names, rows, refusals = schedule_names(), {}, []
    with_blocking = args.blocking or args.ranks * args.micro_batches <= _QUICK

    def row(schedule: Schedule, shown: bool) -> list[str]:
        check_lists(schedule)  # the simulation is the check for deadlock
        free = simulate(schedule, costs)
        real = simulate(schedule, replace(costs, pair=None), blocking=True) if with_blocking else None
        if shown:
            _show(args, schedule, real if real and args.blocking else free)
        numbers = [f"{free.end_time:g}", _number(free.bubble), f"{free.idle_share:.1%}"]
        numbers += [_number(max(free.peak_activations)), f"{real.end_time:g}" if real else "-"]
        return [schedule.name, str(schedule.stages), *numbers]

    if args.name:
        rows[args.name] = row(draft_schedule(args.name, args.ranks, args.micro_batches, args.chunks), True)
    for name in names:
        if name not in rows:
            try:
                chunks = args.chunks if name == "interleaved" else 2
                rows[name] = row(draft_schedule(name, args.ranks, args.micro_batches, chunks), False)
            except ConfigError as error:
                refusals.append(error)
    if not rows:
        raise refusals[0]

    table = [_COLUMNS, *(rows[name] for name in dict.fromkeys([*names, *rows]) if name in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"Costs per rank: F={costs.forward:g} B={costs.backward:g} W={costs.weight:g}", end=" ")
    print(f"transfer={costs.transfer:g}" + (f" F&B={costs.pair:g}" if costs.pair else ""))
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
    for refusal in refusals:
        print(refusal)
    if not with_blocking:
        print("Add --blocking for the last column, which is slow to compute at this size.")


def _show(args: argparse.Namespace, schedule: Schedule, run: Simulation) -> None:
    title = f"{schedule.name}: {schedule.ranks} ranks, {schedule.stages} stages, "
    title += f"{schedule.micro_batches} micro-batches" + (", blocking transfers" if args.blocking else "")
    summary = f"time {run.end_time:g}, bubble {_number(run.bubble)} per rank ({run.idle_share:.1%} idle)"
    print(title)
    print(timeline_text(schedule, run.spans, shutil.get_terminal_size((140, 24)).columns))
    print(summary)
    peaks = run.peak_chunks if len(set(run.peak_chunks)) > 1 else run.peak_chunks[:1]
    print("peak live activations per rank, in chunks:", *peaks)
    if args.svg:
        try:
            args.svg.parent.mkdir(parents=True, exist_ok=True)
            args.svg.write_text(timeline_svg(schedule, run.spans, f"{title}; {summary}"), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"--svg {args.svg} cannot be written: {error.strerror}.") from None
        print(f"wrote {args.svg}")
    print(flush=True)


def _number(value: float) -> str:
    return f"{round(value, 9):g}"
