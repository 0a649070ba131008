"""Whole jobs: on real ranks through the command, and on one rank in this process."""

import csv
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from libai.bench.train.job import read_settings
from libai.bench.train.progress import Deadline
from libai.bench.train.ranks import JobTrainer
from libai.bench.train.recipe import build_config
from libai.data.data_utils.indexed_dataset import make_builder
from libai.errors import ConfigError, DataError
from tests.ranks import launch_env
from tests.runs import GPT, column, metrics

EAGER = dict(extra_args=["graph.enabled=False"])
SIZES = dict(num_layers=4, hidden_size=16, num_attention_heads=2)
JOB = dict(
    model="gpt", **SIZES, **EAGER, mbs=2, gbs=8, seq_len=16, lr=0.01, train_iters=4, warmup_iterations=1
)
TEXT = "The quick brown fox jumps over the lazy dog.\n"


def run(folder, command):
    done = subprocess.run(command, cwd=folder, env=launch_env(), capture_output=True, text=True, timeout=300)
    result = json.loads((folder / "out" / "r_result.json").read_text())
    assert result["success"] == int(done.returncode != 0) and result["run_id"] == "r"
    return result, {metric["name"]: metric for metric in result["metrics"]}, done


def bench(folder, config):
    (folder / "job.json").write_text(json.dumps(dict(run_id="r", config=dict(config, output_dir="out"))))
    return run(folder, [sys.executable, "-m", "libai.cli", "bench", "train", "job.json"])


def series(metric):
    header, *rows = csv.reader(Path(metric["raw_data_url"]).read_text().splitlines())
    assert header == ["iteration", metric["name"].removeprefix("train.")]
    return {int(iteration): float(value) for iteration, value in rows}


def test_a_pipeline_job_gives_one_ranks_losses_and_its_command_reruns_it(tmp_path):
    (tmp_path / "my text.txt").write_text(TEXT * 20)
    (tmp_path / "other.txt").write_text("QZ#@" * 10)
    job = dict(JOB, train_dataset="my text.txt", validation_dataset="my text.txt", test_dataset="other.txt")
    job.update(tokenizer="byte", precision="fp16", eval_interval=2, eval_iters=1)
    result, found, done = bench(tmp_path, job)
    assert result["success"] == 0, done.stderr
    assert result["config"]["train_args"]["precision"] == result["resolved"]["precision"] != "fp16"
    losses, rows = series(found["train.loss"]), metrics(tmp_path / "out" / "r")
    assert losses == {number: rows[number - 1]["total_loss"] for number in (2, 3, 4)}
    assert series(found["train.ppl"]) == {number: math.exp(loss) for number, loss in losses.items()}
    assert [row["iteration"] for row in rows if "test/lm_loss" in row] == [
        3
    ] and "validation/lm_loss" in rows[1]
    assert found["train.validation_loss"]["value"] < losses[2] < found["train.test_loss"]["value"]
    assert 0.05 < found["train.peak_memory_usage"]["value"] < 2
    assert "iteration: 3/4" in (tmp_path / "out" / "r_train.log").read_text()
    assert not list(tmp_path.glob("out/r/model_*"))

    shutil.rmtree(tmp_path / "out")
    (tmp_path / "job.json").unlink()
    assert series(run(tmp_path, shlex.split(result["config"]["command"]))[1]["train.loss"]) == losses

    result, split, done = bench(tmp_path, dict(job, parallel=dict(pp=dict(size=2, type="DualPipeV"))))
    assert result["resolved"]["pipeline_schedule"] == "dualpipev"
    assert series(split["train.loss"]) == pytest.approx(losses, abs=1e-4)
    console = [float(loss) for loss in re.findall(r"total_loss: (\S+)", done.stdout)]
    assert console[1:] == pytest.approx(list(losses.values()), abs=1e-3)
    seconds = column(tmp_path / "out" / "r", "time")
    assert series(split["train.throughput"]) == pytest.approx(
        {n: 8 * 16 / seconds[n - 1] / 2 for n in losses}
    )


FAILING = """
import os, time
from pathlib import Path
from tests.tiny.data import Tokens
from libai.utils import distributed as dist

class Failing(Tokens):
    reads = 0

    def __getitem__(self, index):
        Path(f"{{os.getpid()}}.pid").touch()
        self.reads += 1
        if dist.get_rank() == 1 and self.reads > 12:
            {}
        return super().__getitem__(index)
"""


@pytest.mark.parametrize(
    ("fault", "limit", "code", "cause"),
    [
        ("time.sleep(3600)", 5000, 6, "iteration 4 took longer than timeout_ms=5000"),
        ("raise OSError('the disk is on fire')", None, 2, "OSError: the disk is on fire"),
    ],
)
def test_a_hang_or_crash_ends_all_ranks_and_keeps_the_rows_so_far(tmp_path, fault, limit, code, cause):
    (tmp_path / "failing.py").write_text(FAILING.format(fault))
    overrides = ["graph.enabled=False", "dataloader.train.dataset._target_=failing.Failing"]
    job = dict(model=str(GPT), num_layers=1, train_iters=9, warmup_iterations=1, parallel=dict(dp=2))
    result, found, _ = bench(tmp_path, dict(job, timeout_ms=limit, extra_args=overrides))
    assert result["result_code"] == code and cause in result["error_msg"]
    assert cause in (tmp_path / "out" / "r_train.log").read_text()
    seconds = column(tmp_path / "out" / "r", "time")
    assert series(found["train.throughput"]) == pytest.approx({n: 8 * 8 / seconds[n - 1] / 2 for n in (2, 3)})
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def trained(tmp_path, **changes):
    job, _ = read_settings(dict(config={**JOB, "num_layers": 1, "gbs": 2, **changes}), tmp_path)
    trainer = JobTrainer(build_config(job, tmp_path / "run"), job, Deadline(tmp_path / "deadline", job))
    trainer.train()
    return trainer, metrics(tmp_path / "run")


@pytest.mark.parametrize("model", ["gpt", "bert", "llama", "t5"])
def test_each_model_on_mock_data_text_and_token_files(tmp_path, model):
    _, rows = trained(tmp_path, model=model, vocab_size=1000, train_iters=2)
    assert rows[0]["lm_loss"] == pytest.approx(math.log(1000), abs=0.15)

    (tmp_path / "text").write_text(TEXT * 4)
    builder = make_builder(tmp_path / "tokens.bin")
    builder.add_item(np.frombuffer((TEXT * 4).encode(), np.uint8))
    builder.finalize(tmp_path / "tokens.idx")
    data = dict(train_dataset="tokens", validation_dataset="text", test_dataset="tokens", tokenizer="byte")
    trainer, rows = trained(tmp_path, model=model, **data)
    assert trainer.cfg.model.cfg.vocab_size == len(trainer.tokenizer)
    assert max(rows[-1]["validation/lm_loss"], rows[-1]["test/lm_loss"]) < rows[0]["lm_loss"] - 0.1


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (dict(lr_scheduler_type="constant", warmup_steps=2), [0, 0.5, 1, 1]),
        (dict(lr_scheduler_type="linear", min_lr=0.002), [1, 0.8, 0.6, 0.4]),
        (dict(warmup_ratio=0.25, optimizer="sgd", clip_grad=0), [0, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(tmp_path, schedule, rates):
    assert [100 * row["lr"] for row in trained(tmp_path, vocab_size=9, **schedule)[1]] == pytest.approx(
        rates, abs=2e-3
    )


def test_a_hugging_face_config_gives_the_sizes_that_the_job_does_not(tmp_path):
    config = dict(
        model_type="llama", vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=9
    )
    (tmp_path / "config.json").write_text(
        json.dumps(dict(config, num_attention_heads=4, num_key_value_heads=1))
    )
    changes = dict(model_config="config.json", hidden_size=None, num_attention_heads=None, train_iters=2)
    trainer, _ = trained(tmp_path, model="llama", **changes)
    block = 2 * 16 * 16 + 2 * 16 * 4 + 3 * 16 * 24 + 2 * 16
    assert trainer.facts()["resolved"]["parameters"] == block + 16 + 2 * 50 * 16
    with pytest.raises(ConfigError, match="model_type 'llama'"):
        trained(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(num_key_value_heads=1), "num_key_value_heads"),
        (dict(max_position_embeddings=8), "max_position_embeddings is 8"),
        (dict(tokenizer="byte", vocab_size=100), "vocab_size is 100"),
        (dict(extra_args=["train.global_batch_size=4"]), "extra_args changes train.global_batch_size"),
        (dict(model=str(GPT)), "seq_len is 16, but the samples"),
        (dict(train_dataset="half"), "half.idx"),
    ],
)
def test_what_only_a_rank_can_refuse(tmp_path, changes, message):
    (tmp_path / "half.bin").touch()
    with pytest.raises((ConfigError, DataError), match=message):
        trained(tmp_path, **changes)
