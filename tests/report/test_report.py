import base64
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from libai.cli import main
from libai.config import yaml_syntax
from libai.report.curves import MAX_POINTS, read_curves
from tests.ranks import launch_env

MARKUP = '<a href="x">y<img src=x onerror="document.title=1">&lt;'


def make_run(folder, rows, config=None, command="libai train c.py 2 optim.lr=1"):
    folder.mkdir(parents=True)
    (folder / "metrics.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.yaml").write_text(yaml_syntax.dump(config or {"train": {"train_iter": 9}}))
    record = dict(version=1, packages={}, data={}, command=command, working_folder=str(folder.parent))
    (folder / "run.json").write_text(json.dumps(record))
    return str(folder)


class Page(HTMLParser):
    """The tags, the text outside scripts, and the figure's curves by panel and run."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.curves = set(), [], {}
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        assert "src" not in dict(attrs) or tag != "script"

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.texts += [data.strip()] * bool(data.strip())
        elif call := re.search(r'Plotly\.newPlot\(\s*"plots",\s*', data):
            traces, end = json.JSONDecoder().raw_decode(data, call.end())
            layout, _ = json.JSONDecoder().raw_decode(data, data.index("{", end))
            for trace in traces:
                title = layout["annotations"][int(trace["xaxis"][1:] or 1) - 1]["text"]
                x, y = (np.frombuffer(base64.b64decode(trace[k]["bdata"]), trace[k]["dtype"]) for k in "xy")
                self.curves[title, trace["name"]] = dict(zip(x.tolist(), y.tolist(), strict=True))


def report(tmp_path, *runs):
    assert main(["report", *runs, "-o", str(tmp_path / "page.html")]) == 0
    return Page((tmp_path / "page.html").read_text())


def test_runs_are_overlaid_and_compared(tmp_path):
    rows = [
        dict(iteration=i, total_loss=3 - i, lm_loss=3 - i, grad_norm=0.5, eta_seconds=1) for i in range(3)
    ]
    rows[2]["Acc@1"] = 80
    options = dict(storage_options=dict(key="SECRET"), save_dir="s3://me:SECRET@bucket/run")
    first = make_run(tmp_path / "a" / "run", rows, dict(optim=dict(lr=1e-4, eps=7), train=options))
    second = make_run(
        tmp_path / "b" / "run",
        rows[:1],
        dict(optim=dict(lr=3e-4, eps=7)),
        "bash train.sh net.py c.py 4 --resume",
    )
    page = report(tmp_path, first, second)
    assert page.curves == {
        ("Loss", "a/run"): {0: 3, 1: 2, 2: 1},
        ("Loss", "b/run"): {0: 3},
        ("Gradient norm", "a/run"): {0: 0.5, 1: 0.5, 2: 0.5},
        ("Gradient norm", "b/run"): {0: 0.5},
        ("Acc@1", "a/run"): {2: 80},
    }
    text = "|".join(page.texts)
    assert "|optim.lr|0.0001|0.0003|" in text and "optim.eps" not in text and "SECRET" not in text
    assert f"cd {tmp_path}/a && libai train run/config.yaml 2" in page.texts
    assert f"cd {tmp_path}/b && bash train.sh net.py run/config.yaml 4" in page.texts


def test_live_crashed_and_damaged_runs(tmp_path):
    live, crashed = make_run(tmp_path / "live", []), make_run(tmp_path / "crashed", [])
    lines = [
        '\ufeff{"iteration": 0, "total_loss": 9}',
        "",
        "\0\0",
        '{"iteration": 1, "total_loss": null, "text": "x"}',
        '{"iteration": 0, "total_loss": 2}',
        '{"iteration": 2, "total_lo',
    ]
    (tmp_path / "live" / "metrics.json").write_text("\r\n".join(lines))
    (tmp_path / "crashed" / "metrics.json").unlink()
    page = report(tmp_path, live, crashed)
    np.testing.assert_equal(page.curves, {("Loss", "live"): {0: 2, 1: np.nan}})
    assert {"2 of 9", "0 of 9"} <= set(page.texts)
    assert "live: Lines of metrics.json that are not rows, and are left out: 1." in page.texts
    assert "No rows have been written yet." in report(tmp_path, crashed).texts


def test_a_long_curve_keeps_its_ends_and_its_spikes(tmp_path):
    values = np.random.default_rng(0).uniform(1, 2, 50_001)
    values[[12_345, 40_001]] = 99, -5
    make_run(tmp_path / "run", [dict(iteration=i, x=x) for i, x in enumerate(values.tolist())])
    ((iterations, kept),) = read_curves(tmp_path / "run" / "metrics.json")[0].values()
    assert MAX_POINTS / 2 < len(kept) <= MAX_POINTS and {0, 12_345, 40_001, 50_000} <= set(iterations)
    np.testing.assert_array_equal(kept, values[iterations.astype(int)])


@pytest.fixture
def marked_up(tmp_path):
    rows = [{"iteration": 0, "total_loss": 1, f"</script>{MARKUP}": 2}]
    return [make_run(tmp_path / name, rows, {MARKUP: name}, MARKUP) for name in (MARKUP, "plain")]


def test_users_text_stays_text_and_oneflow_stays_out(tmp_path, marked_up):
    code = "import sys, libai.cli; libai.cli.main(); sys.exit('oneflow' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, "report", *marked_up], cwd=tmp_path, env=launch_env(), check=True
    )
    page = Page((tmp_path / "report.html").read_text())
    assert not {"a", "img"} & page.tags and page.texts.count(MARKUP) == 5


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_plots_and_no_markup(tmp_path, marked_up):
    report(tmp_path, *marked_up)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    done = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=200
    )
    page = Page(done.stdout)
    assert "svg" in page.tags and not {"a", "img"} & page.tags
    assert page.texts.count(MARKUP) == 6 and f"</script>{MARKUP}" in page.texts  # the legend and a title


def test_a_folder_of_runs_and_a_missing_extra_are_named(tmp_path, capsys, monkeypatch):
    run = make_run(tmp_path / "one", [])
    assert main(["report", str(tmp_path)]) == 1
    assert f"These in it are runs: {run}" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "plotly.subplots", None)
    assert main(["report", run, "-o", str(tmp_path / "page.html")]) == 1
    assert "[report]" in capsys.readouterr().err
