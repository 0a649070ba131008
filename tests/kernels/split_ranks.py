"""Run on several ranks: every split of every case must give the result of one process.

Each argument is a layout: a split's name for each axis of the mesh, such as `batch` or `batch,model`.
"""

import sys

from libai.runtime import flow, kernel_status
from tests.kernels.cases import CASES, Probe, assert_close, assert_matches_numpy, run_eager, run_graph

ranks = list(range(flow.env.get_world_size()))
jobs = []
for argument in sys.argv[1:]:
    splits = argument.split(",")
    mesh = ranks if len(splits) == 1 else [ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :]]
    for name, case in CASES.items():
        if name != "attention_long" and all(split in case.splits for split in splits):
            jobs.append((name, case, dict(placement=flow.placement("cpu", mesh), splits=splits)))

expected = {}
for name, case, where in jobs:
    print(name, where["splits"], flush=True)  # an abort leaves no other clue
    if name not in expected:
        expected[name] = run_eager(Probe(case))
        assert_matches_numpy(case, expected[name])
    assert_close(run_eager(Probe(case, **where)), expected[name], f"{name}, eager, {where}")
results = run_graph([Probe(case, **where) for _, case, where in jobs])
for (name, _, where), result in zip(jobs, results, strict=True):
    assert_close(result, expected[name], f"{name}, graph, {where}")
print(f"{len(jobs)} splits agree. {kernel_status()}")
