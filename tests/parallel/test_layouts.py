"""Every layout gives the one-rank run. LIBAI_FULL_MATRIX=1 runs all of them, up to 8 ranks."""

import itertools
import os
from pathlib import Path

import pytest

from tests.parallel.layouts import SCHEDULES, TOLERANCE, measure, ranks_of
from tests.ranks import run_ranks

CHOSEN = [
    "graph sgd drop acc2 recompute",
    "graph adam dp2 zero1 acc2",
    "graph sgd drop tp2 sp",
    "graph sgd drop pp2 acc4 stages=0,0,0,1 recompute staged",
    "eager sgd drop dp2 zero3 acc2",
    "eager sgd clip tp2",
    "eager sgd clip pp2 acc4 zero_bubble",
    "eager sgd drop pp2 acc2 gpipe",
    "eager sgd drop pp2 acc2 interleaved",
    "eager sgd clip pp2 acc8 dualpipev",
    "graph user drop pp2 acc2",
    "eager user drop pp2 acc4 dualpipev recompute",
    "eager user drop pp2 acc2 recompute model.on_self=True",
    "graph sgd drop dp2 tp2 sp zero3",
    "eager adam dp2 pp2 zero2 acc2",
    "eager sgd clip dp2 pp2 zero1 acc2",
]


def full_matrix():
    """Each mesh in each mode under each of the experiments and ZeRO stages, with the other switches in turn."""
    meshes = ["dp2", "tp2", "pp2", "dp2 tp2", "dp2 pp2", "tp2 pp2", "dp4", "tp4", "pp4", "dp2 tp2 pp2"]
    experiments = ["sgd drop", "adam drop", "sgd", "adam"]
    for number, (mesh, mode) in enumerate(itertools.product(meshes, ["graph", "eager"])):
        depth = "" if "pp4" in mesh else "model.cfg.hidden_layers=2"
        for turn, experiment in enumerate(experiments[: 2 if "4" in mesh else 4]):
            stage = (turn + number // 2) % 4
            switches = {
                f"zero{stage}": stage and "dp" in mesh,
                "sp": "tp" in mesh and turn in (0, 3),
                "recompute": turn in (0, 2),
                "acc2": turn < 2,
            }
            yield " ".join(
                [mode, experiment, mesh, *(word for word, on in switches.items() if on), depth]
            ).strip()
    for schedule in SCHEDULES:
        yield f"eager sgd pp2 acc8 {schedule}"
        yield f"eager sgd drop dp2 tp2 pp2 sp zero{len(schedule) % 3 + 1} acc4 recompute {schedule}"
    for mode in "graph", "eager":
        yield from (
            f"{mode} sgd clip {layout}" for layout in ("pp2 acc2", "tp2", "dp2 zero2", "dp2 pp2 zero1")
        )
        yield from (
            f"{mode} user drop {layout}" for layout in ("dp2 zero3", "tp2 sp", "dp2 tp2 pp2 acc2 recompute")
        )
        yield f"{mode} sgd drop pp2 acc2 model.cfg.hidden_layers=5"
    yield "eager sgd clip pp2 acc4 dualpipev"
    yield "eager sgd drop pp4 acc8 dualpipev model.cfg.hidden_layers=8"
    yield "eager sgd drop pp2 acc4 interleaved train.dist.pipeline_chunks=3 model.cfg.hidden_layers=8"


CASES = sorted(
    {*CHOSEN, *(full_matrix() if os.environ.get("LIBAI_FULL_MATRIX") else ())}, key=lambda c: (ranks_of(c), c)
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.mark.parametrize("case", CASES)
def test_a_layout_gives_the_one_rank_run(case, root, request):
    found = measure(case, root, request, cases_per_launch=6)
    assert max(found.values()) < TOLERANCE, found


def test_one_reduction_per_update_and_what_zero_splits(tmp_path):
    run_ranks(2, Path(__file__).with_name("on_data_ranks.py"), tmp_path)
