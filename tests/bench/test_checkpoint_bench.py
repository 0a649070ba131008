import csv
import subprocess
import sys
from pathlib import Path

import pytest

from libai import cli
from libai.bench.checkpoint import results
from libai.bench.checkpoint.cases import STRATEGIES, Case, Layout, Sizes
from libai.bench.checkpoint.scenarios import read_scenarios
from libai.errors import ConfigError
from tests.ranks import ROOT, launch_env

SHIPPED = ROOT / "configs/bench/checkpoint.yaml"


def test_the_full_model_has_llamas_parameter_count():
    assert Sizes().parameters == 8_030_261_248


def test_the_shipped_scenarios():
    smoke, _ = read_scenarios(SHIPPED, ["smoke"])
    assert [case.strategy for case in smoke] == list(STRATEGIES)
    assert smoke[0].layout.world_size == 1 and smoke[-1].layout == Layout(4, 2)
    names = [case.id("local") for case in read_scenarios(SHIPPED, [])[0]]
    assert len(names) == 6 + 6 + 6 + 3
    assert names[-1] == "load-llama_3_1_8b_l4_h512-mp-shd-tp2dp2-ws4-from-tp4dp2-ws8-local"


def scenario(variant="", kind="write", common=""):
    return (
        f"common: {{{common}}}\nscenarios: [{{name: a, scenario: checkpoint_{kind}, variants: [{variant}]}}]"
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "has no scenarios"),
        ("scenarios: {name: a}", "must be a list"),
        (scenario(common="rounds: 0"), "rounds is 0"),
        (scenario(common="rounds: '2'"), "rounds is '2'.* unquoted"),
        (scenario(common="round: 2"), "unknown key 'round'. Did you mean rounds"),
        (scenario(common="rounds: 2, baseline: {rounds: 3}"), "rounds is set in both"),
        (scenario(common="model_id: gpt2"), "model_id is 'gpt2'"),
        (scenario(common="hidden_size: 30"), "multiple of 4"),
        (scenario(kind="copy"), "unknown scenario 'checkpoint_copy'"),
        (scenario("{strategy: ddp}"), r"variants\[0\] has no axis"),
        (scenario("{axis: '=1+1', strategy: ddp}"), "Begin it with a letter"),
        (scenario("{axis: x, strategy: fsdp}"), "unknown strategy 'fsdp'"),
        (scenario("{axis: x, world_size: 2}"), "single has one rank"),
        (
            scenario("{axis: x, strategy: ddp, world_size: 4, tensor_parallel_size: 2}"),
            "model_parallel strategy",
        ),
        (
            scenario("{axis: x, strategy: model_parallel_full, world_size: 8, tensor_parallel_size: 3}"),
            "3 x data",
        ),
        (scenario("{axis: x, strategy: ddp, data_parallel_size: 2}"), "world_size is 1, but"),
        (scenario("{axis: x, strategy: ddp, setup_world_size: 2}"), "only to checkpoint_read"),
        (scenario("{axis: x, strategy: ddp}, {axis: y, strategy: ddp}"), "repeats the case save-.*-ddp-ws1"),
    ],
)
def test_mistakes_in_a_scenario_file(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_scenarios(tmp_path / "s.yaml", [])


def test_an_empty_selection_is_one_message(tmp_path, capsys):
    assert cli.main(["bench", "checkpoint", str(SHIPPED), "--name=smok", f"--output-dir={tmp_path}"]) == 1
    assert "no scenario named 'smok'. Did you mean smoke?" in capsys.readouterr().err


def test_statistics_follow_gcsfs():
    rounds = [
        dict(start=start, end=end, cpu_seconds=2, memory=5, received=7, sent=0)
        for start, end in [(10, 11), (20, 22), (30, 34)]
    ]
    row = results.measurements(
        Case("checkpoint_read", "x", "ddp", Sizes(), *[Layout(1, 2)] * 2, 3), 120, rounds
    )
    assert row["checkpoint_read_throughput_mean_bytes_per_second"] == (240 + 120 + 60) / 3
    durations = [
        row[f"round_duration_{name}_seconds"] for name in ("min", "max", "mean", "p50", "stddev", "p90")
    ]
    assert durations == pytest.approx([1, 4, 7 / 3, 2, (7 / 3) ** 0.5, 3.6])
    assert (row["measurement_window_start_unix_seconds"], row["measurement_window_end_unix_seconds"]) == (
        10,
        34,
    )


def test_a_run_keeps_its_rows_when_a_case_is_refused(tmp_path):
    Path(tmp_path, "s.yaml").write_text("""
common: {rounds: 2, num_layers: 1, hidden_size: 64, vocab_size: 1001}
scenarios:
  - name: write
    scenario: checkpoint_write
    variants: [{axis: size, num_layers: 100000, hidden_size: 4096}]
  - name: read
    scenario: checkpoint_read
    variants: [{axis: cross_size, strategy: model_parallel_full, setup_world_size: 2}]
""")
    command = [sys.executable, "-m", "libai.cli", "bench", "checkpoint", "s.yaml", "--output-dir", "out"]
    run = subprocess.run(command, cwd=tmp_path, env=launch_env(), capture_output=True, text=True, timeout=600)
    assert run.returncode == 1 and "needs about 1218" in run.stderr, run.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["results.csv"]

    rows = list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))
    columns = list(rows[0])
    assert columns[:2] == ["benchmark_case_id", "benchmark_group"] and columns[2:-8] == sorted(columns[2:-8])
    assert [row["setup_tensor_parallel_size"] for row in rows] == ["1", "1", "2"]
    state = Sizes(1, 64, 1001).state_bytes
    for row, verb in zip(rows, ["write", "read", "read"], strict=True):
        assert state < int(row["checkpoint_physical_size_bytes"]) < 1.02 * state
        assert float(row[f"checkpoint_{verb}_throughput_mean_bytes_per_second"]) > 0
        assert row["measurement_round_count"] == "2"
        # gcsfs loads this file into a table with typed columns, where a fraction in an INTEGER is an error.
        for column, text in row.items():
            if column.endswith(("_size", "_count", "_bytes", "_unix_seconds")):
                assert text.isdigit(), column
            elif column.endswith(("_seconds", "_per_second", "_per_sec", "_cores")) and text:
                assert float(text) >= 0, column
