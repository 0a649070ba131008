import json
from pathlib import Path

import pytest

from tests.ranks import run_ranks

PIPELINE = {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(1, [({}, None)]), (2, [({}, None), (PIPELINE, None), (PIPELINE, [0, 1, 1, 0])]), (3, [({}, None)])],
)
def test_accuracy_and_perplexity_count_each_row_once(ranks, layouts):
    run_ranks(ranks, Path(__file__).with_name("on_layouts.py"), *map(json.dumps, layouts), timeout=600)
