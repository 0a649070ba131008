"""Run the real trainer on the tiny configs, and read what it leaves."""

import json
from pathlib import Path

from tests.ranks import run_ranks

ROOT = Path(__file__).resolve().parents[1]
TRAIN_NET = ROOT / "tools" / "train_net.py"
GPT = ROOT / "tests" / "tiny" / "gpt.py"
GPT_SGD = GPT.with_name("gpt_sgd.py")


def train(folder, *options, ranks=1, config=GPT, script=TRAIN_NET, **launch):
    """Launch a run into `folder`; `options` are flags and overrides. Returns the finished process."""
    return run_ranks(ranks, script, "--config-file", config, f"train.output_dir={folder}", *options, **launch)


def metrics(folder, name="metrics.json"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def column(folder, key="total_loss"):
    return [row[key] for row in metrics(folder) if key in row]
