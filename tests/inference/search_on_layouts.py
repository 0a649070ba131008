"""A rank's script: under each layout of argv[1], search as transformers did, and run the pipelines in argv[2]."""

import json
import sys

import pytest

from libai import parallel
from libai.inference import generate_ids
from tests.inference import pipeline_cases, searching

layouts, folder, expected = json.loads(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
for layout in layouts:
    sizes = {f"{axis}_size": size for axis, size in layout.items()}
    for kind in "llama", "storyteller", "translator":
        parallel.setup_dist_util(dict(sizes, pipeline_num_layers=4 if kind == "translator" else 2))
        model, cases = searching.load(kind), searching.cases_of(kind)
        searching.check(kind, model, next(case for case in cases if case["options"].get("num_beams", 1) > 2))
        if kind == "llama":  # ranks whose criteria disagree, as clocks do, must all follow rank 0
            on_rank_zero = [lambda ids, scores: parallel.is_main_process() and ids.shape[1] == 3]
            unchanged = [lambda ids, scores: scores * 1]
            found = generate_ids(model, [[5]], 6, stopping_criteria=on_rank_zero, logits_processor=unchanged)
            assert len(found[0]) == 2, found

    found = pipeline_cases.results(folder, **layout)
    if parallel.is_main_process():
        for rows, expected_rows in zip(found, expected, strict=True):
            assert rows == [pytest.approx(row, abs=1e-5) for row in expected_rows], (layout, rows)
    else:
        assert found == [{}] * len(expected)
parallel.synchronize()
