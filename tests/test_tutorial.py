"""The tutorial's snippets, saved and run as its reader would, with the results that it states."""

import json
import re
import shlex

import numpy as np

from tests.ranks import ROOT, run_ranks
from tests.runs import column
from tests.test_docs import BLOCK, Command, launch_of

BLOCKS = BLOCK.findall((ROOT / "docs" / "tutorial.md").read_text())
SHORTER = "train.train_iter=3 train.log_period=1 train.evaluation.enabled=False train.sample.tokens=2"


def launches():
    """The page's commands by their number of ranks, as (text, script, arguments)."""
    found = {}
    for text in (line for language, code in BLOCKS if language == "bash" for line in code.splitlines()):
        command = Command("docs/tutorial.md", text)
        ranks, script, args = launch_of(command) or (1, command.words[1], [])
        if script == "tools/train_net.py":
            script, args = str(ROOT / script), [*args, *shlex.split(SHORTER)]
        found.setdefault(ranks, []).append((text, script, args))
    return found


def test_the_tutorial(tmp_path):
    names = set()
    for code in (code for language, code in BLOCKS if language == "python"):
        names.add(name := re.match(r"# (\w+\.py)\n", code)[1])
        (tmp_path / name).write_text(code)
    work = launches()
    assert names - {script for runs in work.values() for _, script, _ in runs} == {"my_model.py", "my_run.py"}

    printed = []
    for ranks, runs in work.items():
        done = run_ranks(
            ranks,
            ROOT / "tests" / "docs_rank.py",
            json.dumps(runs),
            cwd=tmp_path,
            env={"PYTHONPATH": tmp_path},
        )
        printed.append([float(loss) for loss in re.findall(r"^update \d: loss (\S+)", done.stdout, re.M)])
    assert len(printed[0]) == 5 and printed[0][-1] < printed[0][0]
    np.testing.assert_allclose(*printed, atol=1e-4)

    output = tmp_path / "output"
    for key in "lm_loss", "sparsity_loss", "active":
        expected = column(output / "one", key)
        assert len(expected) == 3 and min(expected) > 0
        for layout in "tensor", "pipeline":
            np.testing.assert_allclose(column(output / layout, key), expected, atol=1e-4, err_msg=layout)
    assert (output / "notebook" / "model_final").is_dir()
