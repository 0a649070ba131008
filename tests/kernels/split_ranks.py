"""Run on several ranks: every split of every case must give the result of one process."""

import argparse

from libai.runtime import flow, kernel_status
from tests.kernels.cases import CASES as OUR_CASES
from tests.kernels.cases import Probe, assert_close, assert_matches_numpy, run_eager, run_graph
from tests.kernels.cuda_op_cases import CUDA_CASES

CASES = OUR_CASES | CUDA_CASES
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("layouts", nargs="+", help="a split for each axis of the mesh: batch, or batch,model")
parser.add_argument("--cases", nargs="+", default=[name for name in CASES if name != "attention_long"])
arguments = parser.parse_args()

ranks = list(range(flow.env.get_world_size()))
jobs = []
for layout in arguments.layouts:
    splits = layout.split(",")
    mesh = ranks if len(splits) == 1 else [ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :]]
    for name in arguments.cases:
        if all(split in CASES[name].splits for split in splits):
            jobs.append((name, dict(placement=flow.placement("cpu", mesh), splits=splits)))

expected = {}
for name, where in jobs:
    if name not in expected:
        expected[name] = run_eager(Probe(CASES[name]))
        assert_matches_numpy(CASES[name], expected[name])
    assert_close(run_eager(Probe(CASES[name], **where)), expected[name], f"{name}, eager, {where}")
results = run_graph([Probe(CASES[name], **where) for name, where in jobs])
for (name, where), result in zip(jobs, results, strict=True):
    assert_close(result, expected[name], f"{name}, graph, {where}")
print(f"{len(jobs)} splits agree. {kernel_status()}")
