"""Whole runs, through the launcher."""

import json
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.ranks import launch_env, run_ranks
from tests.runs import GPT, GPT_SGD, ROOT, TRAIN_NET, column, metrics, train

EAGER = "graph.enabled=False"


def test_the_quick_start_and_its_yaml(tmp_path):
    folder, corpus = tmp_path / "输出 #1" / "lr=0.1", tmp_path / "my text.txt"
    corpus.write_text("The quick brown fox jumps over the lazy dog.\n" * 100)

    def train_sh(config, ranks, *options):
        command = ["bash", ROOT / "train.sh", "tools/train_net.py", config, str(ranks), *options]
        env = launch_env({"LIBAI_PYTHON": sys.executable})
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    small = "model.cfg.hidden_layers=1", "model.cfg.output_dropout_prob=0.1", "train.sample.tokens=5"
    options = (
        f"train.output_dir={folder}",
        f"corpus.path={corpus}",
        "--fast-dev-run",
        "+train.train_itr=3",
        *small,
    )
    log = train_sh("configs/gpt_quickstart.py", 2, *options)
    assert re.search(r"eta: \S+ +iteration: 19/20 .*total_loss: .* samples/s .* tokens/s .* lr: ", log)
    assert (
        "copypaste: lm_loss_PPL=" in log
        and "Sample:\nThe " in log
        and "Did you mean train.train_iter?" in log
    )
    assert "libibverbs" not in log and "CUDA driver" not in log
    names = {path.name for path in folder.iterdir()}
    assert {"log.txt", "log.txt.rank1", "model_best", "model_final", "last_checkpoint"} <= names
    assert any(name.startswith("events.out.tfevents") for name in names)
    record = json.loads((folder / "run.json").read_text())
    assert "train.sh" in record["command"] and record["packages"]["oneflow"] and record["data"]["train"]
    losses = column(folder)
    assert losses[-1] < losses[0] - 1 and len(losses) == 20
    assert [row["iteration"] for row in metrics(folder) if "lm_loss_PPL" in row] == [9, 19]

    log = train_sh(folder / "config.yaml", 2)
    assert column(folder) == losses and "may differ" not in log
    (earlier,) = (folder / "previous").iterdir()
    assert str(earlier) in log and column(earlier) == losses and (earlier / "model_final").is_dir()

    train_sh(folder / "config.yaml", 1, EAGER)
    np.testing.assert_allclose(column(folder), losses, atol=1e-4)

    # A new run may start from the weights that it is about to move aside.
    corpus.write_text(corpus.read_text() + "More.")
    log = train_sh(
        folder / "config.yaml", 2, EAGER, "train.train_iter=1", f"train.load_weight={folder}/model_final"
    )
    assert column(folder)[0] < losses[0] - 1
    assert "The data of train has changed" in log and "micro-batch" in log


SCRIPT = """
import random
import numpy as np
import oneflow as flow
from libai.config import LazyConfig, default_argument_parser
from libai.engine import DefaultTrainer, default_setup
from libai.utils import distributed as dist

args = default_argument_parser().parse_args()
cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
default_setup(cfg, args)
for seed in flow.manual_seed, np.random.seed, random.seed:
    seed(cfg.train.seed + dist.get_rank())
DefaultTrainer(cfg).train()
"""


def test_a_script_for_the_original_gives_the_same_run_under_oneflows_launcher(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (script := tmp_path / "train_net.py").write_text(SCRIPT)
    options = EAGER, "train.train_iter=3", "dropout.p=0.1"
    command = [
        sys.executable,
        "-m",
        "oneflow.distributed.launch",
        "--nproc_per_node=2",
        f"--master_port={port}",
    ]
    command += [script, "--config-file", GPT, f"train.output_dir={tmp_path / 'theirs'}", *options]
    env = launch_env({"LIBAI_LOOPBACK": "1"})
    subprocess.run(command, env=env, check=True, timeout=300, start_new_session=True)
    train(tmp_path / "ours", *options)
    np.testing.assert_allclose(column(tmp_path / "theirs"), column(tmp_path / "ours"), atol=1e-5)


FAILING = """
from tests.tiny.data import Tokens
from libai.utils import distributed as dist

class Failing(Tokens):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        if dist.get_rank() == 1 and self.reads > 12:
            raise OSError("the disk is on fire")
        return super().__getitem__(index)
"""


def test_an_exception_on_one_rank_ends_a_run_that_can_be_resumed(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    options = EAGER, "train.checkpointer.period=1", "train.train_iter=5"
    failing = "dataloader.train.dataset._target_=failing.Failing"
    failed = train(tmp_path / "run", *options, failing, ranks=2, cwd=tmp_path, check=False)
    assert failed.returncode == 1 and failed.stdout.count("OSError: the disk is on fire") == 1
    assert "failing.py" in failed.stdout and len(column(tmp_path / "run")) == 3
    assert "Training from iteration 3" in train(tmp_path / "run", *options, "--resume").stdout
    assert [row["iteration"] for row in metrics(tmp_path / "run")] == list(range(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ("optim.lr=1e30", "train.dist.pipeline_parallel_size=2", EAGER),
            "The loss is not finite at iteration 1",
        ),
        (
            ("model.cfg.num_attention_heads=1", "train.dist.tensor_parallel_size=2"),
            "These tensor sizes fit: [1]",
        ),
        (
            (
                "train.dist={pipeline_parallel_size:2,pipeline_schedule:dualpipev}",
                "train.num_accumulation_steps=2",
            ),
            "micro-batches",
        ),
        (("train.dist={pipeline_parallel_size:2,pipeline_num_layers:1}",), "2 stages (1 on each of 2 ranks)"),
    ],
)
def test_a_mistake_on_two_ranks_is_one_message(tmp_path, options, message):
    failed = run_ranks(
        2, TRAIN_NET, "--config-file", GPT, f"train.output_dir={tmp_path}", *options, check=False
    )
    assert failed.returncode == 1 and "Traceback" not in failed.stdout
    assert len([line for line in failed.stdout.splitlines() if message in line]) == 1, failed.stdout


def test_the_fallback_kernels_train_the_same_run(tmp_path):
    options = (
        "dropout.p=0.1",
        "train.train_iter=3",
        "model.cfg.hidden_layers=1",
        "train.num_accumulation_steps=2",
    )
    log = train(tmp_path / "stock", *options, config=GPT_SGD, ranks=2, env={"LIBAI_KERNELS": "stock"}).stdout
    assert (
        "stock ops" in log and "plug-in" in train(tmp_path / "fast", *options, EAGER, config=GPT_SGD).stdout
    )
    np.testing.assert_allclose(column(tmp_path / "stock"), column(tmp_path / "fast"), atol=1e-5)
    # The compiled kernels count their own work, which shows that they ran in one run and not in the other.
    assert column(tmp_path / "fast", "gflops") and not column(tmp_path / "stock", "gflops")
