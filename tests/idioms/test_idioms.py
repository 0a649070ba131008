"""Code that users write gives the result of one eager rank: in either mode, on any layout, and across a resume.

LIBAI_FULL_MATRIX=1 draws 60 cases in place of a few, also on 4 ranks. LIBAI_IDIOM_SEED draws others.
"""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

from libai.errors import ModelError
from tests.idioms import menu, runs
from tests.parallel.layouts import TOLERANCE, ranks_of
from tests.ranks import run_ranks

FULL = bool(os.environ.get("LIBAI_FULL_MATRIX"))
LAYOUTS = ["", "acc2", "acc2 recompute", "dp2", "dp2 zero1 acc2", "dp2 zero2 eager", "dp2 zero3"]
LAYOUTS += ["dp2 zero3 recompute eager", "tp2", "tp2 sp acc2", "tp2 eager", "pp2 acc2", "pp2 acc2 recompute"]
LAYOUTS += ["pp2 acc4 zero_bubble", "pp2 acc4 dualpipev deep"]
LAYOUTS += ["dp2 tp2", "dp2 pp2 acc2 zero1", "tp2 pp2 acc2"] if FULL else []
# What changes a value that a graph has kept. Together they would exhaust its patience.
HOOKED = {"dict_value", "global_value", "dropout_rate", "eval_mode"}
STEADY = " ".join(idiom for idiom in menu.TRACEABLE if idiom not in {*HOOKED, "frozen"})
CHOSEN = [
    f"{STEADY} acc2 recompute",
    f"{STEADY} tp2 sp",
    f"{STEADY} pp2 acc2",
    f"{' '.join(sorted(HOOKED))} frozen resumed",
    f"{' '.join(menu.PER_MICRO_BATCH)} acc2 recompute resumed",
    "noise routing arange local_constant iteration item branch annealed tied long_residual pp2 acc2 resumed",
    "routing deep acc4 recompute",  # with so few tokens, an expert gets none
    "routing deep dp2 acc4",
    "penalty dp2 acc2",
    "free_tensor tp2",
    "free_tensor extra_loss pp2 acc2 recompute",
    "arange graph.global_mode.enabled=True graph.required=True",
]


def drawn_case(seed):
    rng = random.Random(seed)
    idioms = rng.sample(menu.TRACEABLE, 5) + rng.sample(menu.EAGER, rng.choice([0, 0, 1, 3]))
    words = [*idioms, rng.choice(list(menu.OPTIMIZERS)), rng.choice(LAYOUTS), rng.choice(["", "resumed"])]
    return " ".join(filter(None, words))


FIRST_SEED = int(os.environ.get("LIBAI_IDIOM_SEED", 0))
CASES = sorted([*CHOSEN, *map(drawn_case, range(FIRST_SEED, FIRST_SEED + (60 if FULL else 4)))], key=ranks_of)


def reference_of(case):
    words = case.split()
    keeps_split = bool(set(words) & set(menu.PER_MICRO_BATCH))
    kept = [
        w
        for w in words
        if w in runs.IDIOMS or w in menu.OPTIMIZERS or (keeps_split and re.match(r"acc\d", w))
    ]
    return " ".join([*kept, "eager"])


@pytest.fixture(scope="module")
def result_of(tmp_path_factory, request):
    """Cases on several ranks share a launch with the next few, since starting ranks takes as long as a case."""
    root, references = tmp_path_factory.mktemp("idioms"), {}
    items = (
        item for item in request.session.items if item.function is test_a_case_gives_one_eager_ranks_result
    )
    selected = [item.callspec.params["case"] for item in items]

    def result(case):
        if ranks_of(case) == 1:
            if case not in references:
                references[case] = runs.run(case, tmp_path_factory.mktemp("one_rank"))
            return references[case]
        written = root / f"{CASES.index(case)}.json"
        if not written.exists():
            following = [
                other for other in selected[selected.index(case) :] if ranks_of(other) == ranks_of(case)
            ]
            (root / "cases.json").write_text(
                json.dumps([(CASES.index(each), each) for each in following[:8]])
            )
            launch = run_ranks(
                ranks_of(case), Path(runs.__file__), root / "cases.json", timeout=900, check=False
            )
            assert written.exists(), launch.stdout[-6000:]
        return json.loads(written.read_text())

    return result


@pytest.mark.parametrize("case", CASES)
def test_a_case_gives_one_eager_ranks_result(case, result_of):
    found, expected = result_of(case), result_of(reference_of(case))
    assert "error" not in found, found["error"]
    for key in "losses", "weights":
        np.testing.assert_allclose(found[key], expected[key], atol=TOLERANCE, err_msg=key)
    words = set(case.split())
    gave_up = re.search("runs eagerly from here on, because .*", found["log"])
    if not words & {"eager", "zero_bubble", "dualpipev", "graph.required=True", "annealed"}:
        accumulates = any(re.fullmatch(r"acc\d", word) for word in words)
        could_hang = "penalty" in words and accumulates and bool(words & {"dp2", "tp2"})
        assert bool(gave_up) == (could_hang or bool(words & {*menu.EAGER, "free_tensor"})), found["log"]
    assert not gave_up or re.search(r"idioms/menu.py:\d+ \(`|no module holds|weight penalty", gave_up[0]), (
        gave_up[0]
    )
    assert re.search(r"iteration: 3/4 .* spread: \d", found["log"])


@pytest.mark.parametrize(
    "idiom", ["gradient_hook", "forward_hook", "extra_loss", "functional_dropout", "noise"]
)
def test_an_idiom_has_an_effect_on_the_reference(idiom, result_of):
    assert (
        np.abs(np.subtract(result_of(f"{idiom} eager")["weights"], result_of("eager")["weights"])).max()
        > 1e-3
    )


@pytest.mark.parametrize(
    ("idiom", "line"),
    [
        ("buffer", "self.mean.mul_(0.5)"),
        ("counter", "self.calls += 1"),
        ("item", ".item()"),
        ("branch", "self.head.bias.abs().sum() > 0"),
        ("python_random", "random.random()"),
    ],
)
def test_a_required_graph_names_the_line_that_prevents_it(idiom, line, tmp_path):
    with pytest.raises(ModelError, match=rf"graph.required is set.*menu.py:\d+ .*{re.escape(line)}"):
        runs.trainer_for(idiom, tmp_path, "graph.required=True").train()


@pytest.mark.parametrize("layout", ["acc2", "acc4 eager"])
def test_dropout_with_the_samples_on_another_axis_is_refused_with_the_line_to_write(layout, tmp_path):
    error = runs.run(f"sequence_first {layout}", tmp_path)["error"]
    assert "self.drop(h.transpose(0, 1))" in error and "Dropout(p, batch_dim=1)" in error


def test_state_that_several_stages_share_is_refused(tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps([(0, "counter_across_stages pp2 acc2")]))
    run_ranks(2, Path(runs.__file__), tmp_path / "cases.json")
    assert "changes Net.count and uses it in the pipeline stages [0, 1]" in (tmp_path / "0.json").read_text()


def test_a_config_from_before_random_by_sample_keeps_the_generators_numbers(tmp_path, result_of):
    earlier = runs.run("functional_dropout eager train.random_by_sample=False", tmp_path)
    assert earlier["losses"] != result_of("functional_dropout eager")["losses"]
    assert "train.random_by_sample is off" in earlier["log"]
