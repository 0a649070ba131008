"""Layouts as short words, and their comparison with the one-rank run."""

import json
import math
import re
from pathlib import Path

import numpy as np

from tests.ranks import run_ranks
from tests.runs import GPT, metrics

TOLERANCE = 1e-4
UPDATES = 20
SCHEDULES = "gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipev"
# Words that change the experiment, and so the reference.
EXPERIMENT = {
    "adam": [],
    "sgd": [],
    "user": [],
    "drop": ["dropout.p=0.1"],
    "clip": ["optim.params.clip_grad_max_norm=0.01", "optim.params.clip_grad_norm_type=2.0", "optim.lr=2.0"],
}
# Words that must not.
LAYOUT = {
    r"dp(\d)": "train.dist.data_parallel_size={}",
    r"tp(\d)": "train.dist.tensor_parallel_size={}",
    r"pp(\d)": "train.dist.pipeline_parallel_size={}",
    r"sp": "train.dist.sequence_parallel=True",
    r"acc(\d)": "train.num_accumulation_steps={}",
    r"zero(\d)": "train.zero_optimization={{enabled:True,stage:{}}}",
    r"recompute": "train.activation_checkpoint.enabled=True",
    r"stages=(.*)": "train.dist.custom_pipeline_stage_id=[{}]",
    f"({'|'.join(SCHEDULES)})": "train.dist.pipeline_schedule={}",
    r"staged": "model._target_=tests.tiny.user_model.Staged",
    r"graph": "graph.enabled=True",
    r"eager": "graph.enabled=False",
    r"(.*\..*=.*)": "{}",
}


def ranks_of(case):
    return math.prod(int(size) for size in re.findall(r"\b[dtp]p(\d)\b", case))


def reference_of(case):
    return " ".join(
        ["eager", *(word for word in case.split() if word in EXPERIMENT or word.startswith("model."))]
    )


def _run_of(case, root):
    words = case.split()
    config = GPT.with_name("user.py" if "user" in words else "gpt_sgd.py" if "sgd" in words else "gpt.py")
    options = [f"train.train_iter={UPDATES}", "train.evaluation.enabled=True"]
    for word in words:
        options += EXPERIMENT[word] if word in EXPERIMENT else [_option(word)]
    return str(folder_of(case, root)), str(config), options


def _option(word):
    matches = ((re.fullmatch(pattern, word), option) for pattern, option in LAYOUT.items())
    return next(option.format(*match.groups()) for match, option in matches if match)


def folder_of(case, root):
    return Path(root, case.replace(" ", "-"))


def train_cases(cases, root, timeout=1200):
    """Unless the first of `cases` has its results, train all in one launch. They need equally many ranks."""
    first, *others = dict.fromkeys(cases)
    finished = folder_of(first, root) / "results.npz"
    if not finished.exists():
        listing = Path(root, "cases.json")
        listing.write_text(json.dumps([_run_of(case, root) for case in (first, *others)]))
        script = Path(__file__).with_name("train_cases.py")
        launch = run_ranks(ranks_of(first), script, listing, timeout=timeout, check=False)
        # A later case that fails comes first in the launch of its own test.
        assert finished.exists(), launch.stdout


def differences(case, root):
    """The largest differences from the one-rank eager run."""
    folders = folder_of(case, root), folder_of(reference_of(case), root)
    rows, expected_rows = (metrics(folder) for folder in folders)
    assert [row["iteration"] for row in rows] == list(range(UPDATES))
    found = {
        name: max(
            abs(row[key] - expected[key])
            for row, expected in zip(rows, expected_rows, strict=True)
            if key in expected
        )
        for name, key in dict(loss="total_loss", norm="grad_norm", evaluation="eval/lm_loss").items()
    }
    results, expected = (np.load(folder / "results.npz") for folder in folders)
    assert results.files == expected.files
    found["weights and sample"] = max(np.abs(results[name] - expected[name]).max() for name in expected.files)
    return found
