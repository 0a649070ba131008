import json
import sys
from xml.etree import ElementTree

import pytest

from libai.cli import main
from libai.pipeline import Action, write_chrome_trace


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *more):
        code = main(["schedule", *line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        return code, out + err

    return run


def test_timeline_and_table(run):
    code, text = run("1f1b --ranks 2 --micro-batches 2")
    assert code == 0
    assert (
        "rank 0 |0F0|0F1........|0B0    ....|0B1    |\nrank 1 ....|1F0|1B0    |1F1|1B1    ........|" in text
    )
    assert "peak live activations per rank, in chunks: 2 1" in text
    assert ["zero_bubble", "2", "7", "1", "14.3%", "2", "7"] in [line.split() for line in text.splitlines()]
    assert "dualpipev on 2 pipeline rank(s) needs at least 4" in text


def test_costs_and_pairs(run):
    _, text = run("dualpipev --ranks 2 --micro-batches 4 -F 2 -B 4 -W 2 --pair 6")
    assert "time 26, bubble 2 per rank" in text and "|0F3&3B1" in text


def test_a_long_timeline_fits_the_terminal(run):
    _, text = run("interleaved --ranks 33 --micro-batches 66")
    rows = [line for line in text.splitlines() if line.startswith("rank ")]
    assert len(rows) == 33 and {len(row) for row in rows} == {120}
    assert "Add --blocking" in text


def test_the_svg_has_every_action_and_transfer(run, tmp_path):
    path = tmp_path / "new" / "a.svg"
    run("gpipe --ranks 2 --micro-batches 1 --transfer 0.5 --blocking --svg", path)
    titles = [node.text for node in ElementTree.parse(path).findall(".//{*}title")]
    moves = ["1f0: 1 to 1.5", "1g0: 4.5 to 5"] * 2
    assert sorted(titles) == sorted(
        ["0F0: 0 to 1", "1F0: 1.5 to 2.5", "1B0: 2.5 to 4.5", "0B0: 5 to 7", *moves]
    )


@pytest.mark.parametrize(
    "line, message",
    [
        ("zb --ranks 2 --micro-batches 4", "zero_bubble"),
        ("dualpipev --ranks 2 --micro-batches 3", "at least 4"),
        ("--ranks 0 --micro-batches 3", "pipeline ranks"),
        ("1f1b --ranks 2 --micro-batches 4 -W 3", "part of backward"),
        ("1f1b --ranks 2 --micro-batches 4 -F nan", "forward"),
        ("1f1b --ranks 2 --micro-batches 4 --svg .", "cannot be written"),
    ],
)
def test_bad_input(run, line, message):
    code, text = run(line)
    assert code == 1 and message in text and "Traceback" not in text


def test_chrome_trace(tmp_path):
    spans = [(1, Action("f", 1, 0), 100.5, 100.75), (0, Action("F", 0, 0), 100.0, 100.5)]
    write_chrome_trace(tmp_path / "trace.json", spans)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    found = [(e["tid"], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert found == [(1, "1f0", 500_000, 250_000), (0, "0F0", 0, 500_000)]
