"""Runs that the first release wrote give the same figures when today's code reruns or resumes them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.ranks import run_ranks
from tests.runs import metrics

STORED = Path(__file__).parent
MODELS = "gpt", "llama", "bert", "t5", "vit"
CHECKPOINT, UPDATES_IN_CHECKPOINT = "model_0000002", 3
# A rerun has the mode in which the run was written. These two are resumed in the other mode.
RESUME_OPTIONS = {"vit": ["graph.enabled=False"], "llama": ["graph.enabled=True"]}


@pytest.fixture(scope="module")
def replayed(request, tmp_path_factory):
    """Make the runs of all selected tests in one process. Gives their parent folder and the output."""
    root, commands = tmp_path_factory.mktemp("released"), []
    for item in request.session.items:
        if item.module is not request.module:
            continue
        model, action = item.callspec.params["model"], item.callspec.params["action"]
        folder = root / f"{action}-{model}"
        command = ["--config-file", str(STORED / model / "config.yaml"), f"train.output_dir={folder}"]
        if action == "resume":
            shutil.copytree(STORED / model, folder)
            (folder / "last_checkpoint").write_text(CHECKPOINT)
            # Only the rows up to the checkpoint are there, so that the later ones must be computed.
            rows = (folder / "metrics.json").read_text().splitlines(keepends=True)
            (folder / "metrics.json").write_text("".join(rows[:UPDATES_IN_CHECKPOINT]))
            command = ["--resume", *command, *RESUME_OPTIONS.get(model, [])]
        commands.append(command)
    return root, run_ranks(1, STORED / "replay.py", json.dumps(commands), timeout=900, check=False).stdout


@pytest.mark.parametrize("action", ["rerun", "resume"])
@pytest.mark.parametrize("model", MODELS)
def test_a_stored_run_is_reproduced(model, action, replayed):
    root, output = replayed
    folder = root / f"{action}-{model}"
    assert (folder / "model_final").exists(), output
    rows, stored_rows = metrics(folder), metrics(STORED / model)
    for row, stored in zip(rows, stored_rows, strict=True):
        figures = [key for key in stored if key in ("iteration", "lr", "grad_norm") or key.endswith("loss")]
        expected = {key: stored[key] for key in figures}
        assert {key: row[key] for key in figures} == pytest.approx(expected, rel=1e-5)
    if action == "resume":  # Equal timings show that the first updates were not simply done again.
        assert rows[:UPDATES_IN_CHECKPOINT] == stored_rows[:UPDATES_IN_CHECKPOINT]
