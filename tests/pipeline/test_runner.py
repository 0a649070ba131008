import json
import re
from pathlib import Path

import numpy as np

from libai.pipeline import build_schedule
from tests.ranks import run_ranks
from tests.runs import ROOT, column, train

PROJECT = ROOT / "projects" / "dualpipev"


def test_awkward_models_get_right_gradients_or_are_refused_by_name(tmp_path):
    run_ranks(2, Path(__file__).with_name("on_two_ranks.py"), tmp_path)


def test_the_example_equals_one_rank():
    outputs = (run_ranks(ranks, PROJECT / "train_batch.py").stdout for ranks in (1, 4))
    one, four = ([float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in outputs)
    assert len(one) == 5 and one[-1] < one[0]
    np.testing.assert_allclose(four, one, atol=1e-5)


def test_the_example_as_a_configs_model_and_its_trace(tmp_path):
    config, ranks = PROJECT / "configs" / "config.py", "train.dist.pipeline_parallel_size={}"
    train(tmp_path / "one", ranks.format(1), "train.train_micro_batch_size=80", config=config)
    options = ranks.format(2), "train.train_micro_batch_size=20", "train.dist.pipeline_trace_iter=1"
    log = train(tmp_path / "two", *options, config=config, ranks=2).stdout
    np.testing.assert_allclose(column(tmp_path / "two"), column(tmp_path / "one"), atol=1e-5)
    assert "cannot express the dualpipev schedule, so it runs eagerly" in log
    printed = [float(loss) for loss in re.findall(r"total_loss: (\S+)", log)]
    np.testing.assert_allclose(printed, column(tmp_path / "one"), rtol=1e-3)
    events = json.loads((tmp_path / "two" / "trace.json").read_text())["traceEvents"]
    traced = [event["name"] for event in events if event["ph"] == "X"]
    assert traced == [
        str(action) for actions in build_schedule("dualpipev", 2, 4).actions for action in actions
    ]
