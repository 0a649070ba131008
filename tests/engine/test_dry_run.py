import re
import subprocess
import sys

import pytest

from tests.ranks import ROOT, launch_env
from tests.runs import GPT, metrics, train

SMALL = "graph.enabled=False", "model.cfg.hidden_layers=2", "train.train_iter=2"
DATA = """
from tests.tiny.data import Tokens

class Renamed(Tokens):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        sample.targets = sample.labels
        return sample

class Broken(Tokens):
    def __getitem__(self, index):
        return 1 / 0
"""


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def test_a_dry_run_foretells_the_run_and_leaves_its_folder_alone(tmp_path):
    train(tmp_path / "run", *SMALL)
    first, before = metrics(tmp_path / "run")[0], contents(tmp_path)
    assert first["tokens_per_second"] == pytest.approx(8 * 8 / first["time"])
    assert 0.05 < first["peak_memory_gib"] < 2 and first["grad_norm"] > 0

    command = ["bash", ROOT / "train.sh", "tools/train_net.py", GPT, "2", "--dry-run", *SMALL]
    command += [
        "train.output_dir=run",
        "train.dist.pipeline_parallel_size=2",
        "train.evaluation.enabled=True",
    ]
    env = launch_env({"LIBAI_PYTHON": sys.executable})
    log = subprocess.check_output(command, env=env, cwd=tmp_path, text=True, timeout=300)
    assert contents(tmp_path) == before
    assert "Run plan" in log and "would move" in log and "lm_loss_PPL" in log
    assert float(re.search(r"a loss of (\d+\.\d+)", log)[1]) == pytest.approx(first["total_loss"], abs=1e-4)
    block = 4 * 32 * 32 + 2 * 32 * 64 + 9 * 32 + 64
    assert f"rank 0: {block + (65 + 16) * 32:,} parameters" in log
    assert f"rank 1: {block + 2 * 32:,} parameters" in log


@pytest.mark.parametrize(
    ("dataset", "message", "traceback"),
    [
        ("Renamed", "DataError: The batch has the field 'targets'", False),
        ("Broken", "ZeroDivisionError", True),
    ],
)
def test_only_an_error_in_the_users_code_has_a_traceback(tmp_path, dataset, message, traceback):
    (tmp_path / "mine.py").write_text(DATA)
    options = "--dry-run", f"dataloader.train.dataset._target_=mine.{dataset}"
    done = train("run", *SMALL, *options, cwd=tmp_path, check=False)
    assert done.returncode == 1 and done.stdout.count(message) == 1
    assert ("Traceback" in done.stdout) == ('mine.py", line' in done.stdout) == traceback
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]
