"""Under `train.bitwise`, every layout has the weights, losses and norms of one rank, or is refused by name."""

import re

import numpy as np
import pytest

from tests.bitwise.bitwise_runs import differing, reference_of, refusal_of, results_of, train
from tests.parallel.layouts import SCHEDULES

CHOSEN = [
    "gpt drop clip pp2 zero_bubble recompute",
    "gpt wide unkeyed threads3",
    "plain drop pp2 dualpipev recompute",
    "plain drop dp2 zero2",
]
MORE = [f"gpt drop clip dp{size} zero{stage}" for size in (2, 3) for stage in (1, 2)]
MORE += [f"gpt drop clip pp2 {schedule}" for schedule in SCHEDULES]
MORE += ["gpt drop clip dp2", "gpt drop clip pp3 recompute", "gpt drop clip dp2 pp2 zero3 recompute"]
MORE += ["gpt drop clip eager threads2", "gpt wide dp2 zero1", "plain drop dp2 pp2 zero1 recompute"]
MORE += ["gpt wide threads3", "gpt drop clip dp3 zero3", "plain drop dp3 zero2"]
MORE += ["gpt_sgd drop dp3 zero1", "user drop dp3 zero3", "t5 drop dp2 zero3 recompute"]
MORE += ["plain model.flaw=hooked dp2 zero1"]
MORE += [
    f"{config} drop {layout}"
    for config in ("llama", "bert", "vit", "swin", "experts", "deepseek", "lora_gpt", "packed", "muon")
    for layout in ("dp2 zero3 recompute", "pp2 zero_bubble")
]
RESUMED = {"gpt drop clip dp3 zero3 resumed": "gpt drop clip pp2 interleaved stopped"}
RESUMED_TOO = {"plain drop pp2 recompute resumed": "plain drop dp2 zero3 stopped"}
REFUSED = {
    "plain model.flaw=huge": r"gradient of \S+ reaches .* would overflow",
    "plain model.flaw=undefined": r"gradient of \S+ is not finite at iteration 0",
    "plain model.flaw=counts": "changes PlainModel.calls .* train.bitwise does not cover",
    "plain model.flaw=drifts": "run twice, and gave two gradients",
    "plain model.flaw=draws": "Python's or NumPy's generator .* train.bitwise does not cover",
    "plain model.flaw=batch_norm": "running statistics of norm",
    "plain model.flaw=hooked dp2 zero3": "gradient hook of mix.weight under ZeRO 3",
    "plain model.flaw=shares pp2": "with a pipeline: .* two gradients for rare",
    "plain model.flaw=skips pp2 interleaved": "sent to several stages",
}


def marked(chosen, more):
    return [*chosen, *(pytest.param(case, marks=pytest.mark.full_matrix) for case in more)]


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    """Trains the cases of all selected tests at once, so that they share a few launches."""
    items = (item for item in request.session.items if item.module is request.module)
    cases = [item.callspec.params["case"] for item in items]
    first_legs = [leg for case, leg in {**RESUMED, **RESUMED_TOO}.items() if case in cases]
    references = [reference_of(case) for case in cases if case not in REFUSED]
    folder = tmp_path_factory.mktemp("bitwise")
    train(
        [*references, *first_legs, *cases, *(["gpt drop clip"] if "gpt drop clip unkeyed" in cases else [])],
        folder,
    )
    return folder


@pytest.mark.parametrize("case", marked([*CHOSEN, *RESUMED], [*MORE, *RESUMED_TOO]))
def test_a_layout_has_the_bits_of_one_rank(case, root):
    assert not differing(case, reference_of(case), root)


@pytest.mark.parametrize("case", ["gpt drop clip unkeyed"])
def test_the_key_changes_only_the_rounding(case, root):
    assert differing(case, "gpt drop clip", root)
    keyed = results_of("gpt drop clip", root)
    for name, values in results_of(case, root).items():
        np.testing.assert_allclose(keyed[name], values, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("case", marked(list(REFUSED)[:-2], list(REFUSED)[-2:]))
def test_what_would_change_the_bits_stops_the_run(case, root):
    assert re.search(REFUSED[case], refusal_of(case, root))
