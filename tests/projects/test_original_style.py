import re
from pathlib import Path

import pytest

from tests.runs import metrics, train

PROJECT = Path(__file__).with_name("original_style")


def run(folder, *options, ranks=1):
    return train(folder, *options, ranks=ranks, config=PROJECT / "config.py", script=PROJECT / "train_net.py")


def test_a_project_for_the_original_runs_unchanged_on_a_combined_layout(tmp_path):
    run(tmp_path / "one", "graph.enabled=False")
    layout = "train.dist.tensor_parallel_size=2", "train.dist.pipeline_parallel_size=2"
    run(tmp_path / "four", *layout, ranks=4)
    expected, found = (
        [
            {key: x for key, x in row.items() if key in ("total_loss", "gain", "lr") or "Residues" in key}
            for row in metrics(tmp_path / name)
        ]
        for name in ("one", "four")
    )
    first, last = expected[0], expected[-1]
    assert len(expected) == 8 and last["total_loss"] < first["total_loss"] and last["gain"] != first["gain"]
    assert (last["Residues_0/rows"], last["Residues_1/rows"]) == (13, 1)
    assert found == [pytest.approx(row, abs=1e-4) for row in expected]

    log = run(tmp_path / "one", "--eval-only", f"train.load_weight={tmp_path}/four/model_final").stdout
    scores = [float(x) for x in re.findall(r"copypaste: scores/first=(\S+)", log)]
    assert scores == pytest.approx([last[f"Residues_{n}/scores/first"] for n in (0, 1)], abs=1e-4)
