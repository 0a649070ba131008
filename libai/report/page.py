"""The page around the plots. Whatever came from a run goes through `escape`."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from libai.config.compare import differing
from libai.report.plots import COLOURS, figure_html
from libai.report.runs import Run

# The policy makes the browser refuse any request, so the page works offline and tells nobody that it is read.
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #222; max-width: 1300px; margin: 16px auto; padding: 0 20px }
h1 { font-size: 20px } h2 { font-size: 16px; margin-top: 24px } h3 { font-size: 14px; margin-bottom: 0 }
table { border-collapse: collapse; display: block; overflow-x: auto; margin-bottom: 16px }
th, td { text-align: left; padding: 3px 24px 3px 0; border-bottom: 1px solid #ddd; vertical-align: top }
pre { background: #f4f4f4; padding: 8px; margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
p { margin: 8px 0 2px } .note { color: #a40 }
</style>
"""


def render(runs: Sequence[Run]) -> str:
    labels = [
        f'<span style="color: {COLOURS[number % len(COLOURS)]}">&#9632;</span> {escape(run.name)}'
        for number, run in enumerate(runs)
    ]
    summary = [[label, *map(escape, _summary(run))] for label, run in zip(labels, runs, strict=True)]
    return "\n".join(
        [
            _HEAD + f"<title>LiBai: {escape(', '.join(run.name for run in runs))}</title>",
            "<h1>LiBai run report</h1>",
            _table(["Run", "Iterations", "Last loss", "Peak memory"], summary),
            *(f'<p class="note">{escape(f"{run.name}: {note}")}</p>' for run in runs for note in run.notes),
            figure_html(runs),
            _differences(runs, labels),
            "<h2>Commands</h2>",
            *(f"<h3>{label}</h3>\n{_commands(run)}" for label, run in zip(labels, runs, strict=True)),
            "</html>\n",
        ]
    )


def _summary(run: Run) -> list[str]:
    def last(name: str, form: str) -> str:
        return form.format(run.curves[name].values[-1]) if name in run.curves else ""

    done = max((int(curve.iterations[-1]) + 1 for curve in run.curves.values()), default=0)
    planned = run.config.get("train.train_iter")
    # Epochs and samples become iterations only after the config is saved.
    known = type(planned) is int and not (
        run.config.get("train.train_epoch") or run.config.get("train.train_samples")
    )
    return [
        f"{done:,} of {planned:,}" if known else f"{done:,}",
        last("total_loss", "{:.5g}"),
        last("peak_memory_gib", "{:.2f} GiB"),
    ]


def _differences(runs: Sequence[Run], labels: Sequence[str]) -> str:
    configs = {label: run.config for label, run in zip(labels, runs, strict=True) if run.config}
    if len(configs) < 2:
        return ""
    rows = [[escape(key), *map(_value, values)] for key, values in differing(*configs.values()).items()]
    return "<h2>Config keys that differ</h2>\n" + (
        _table(["Key", *configs], rows) if rows else "<p>None.</p>"
    )


def _value(value: Any) -> str:
    return escape(value if isinstance(value, str) else json.dumps(value, default=repr))


def _commands(run: Run) -> str:
    blocks = [f"<p>{label}</p><pre>{escape(command)}</pre>" for label, command in run.commands.items()]
    return "\n".join(blocks) or "<p>The folder has no run.json and no config.yaml.</p>"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", line("th", header), *(line("td", row) for row in rows), "</table>"])
