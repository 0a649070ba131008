"""Each switch of the layout has its effect.

A layout must not change the losses, so equal losses cannot show that a switch was obeyed. These tests look at
what each of two ranks holds and does.
"""

import json
from pathlib import Path

import pytest

from libai.pipeline import build_schedule
from tests.parallel.layouts import SCHEDULES
from tests.ranks import run_ranks

GRAPH, TENSOR = "graph.enabled=True", "train.dist.tensor_parallel_size=2"
SEQUENCE = "train.dist.sequence_parallel=True"
PIPELINE = "train.dist.pipeline_parallel_size=2"
FOUR_LAYERS, TWO_STEPS = "model.cfg.hidden_layers=4", "train.num_accumulation_steps=2"
ZERO = "train.zero_optimization={{enabled:True,stage:{}}}".format
CASES = {
    "data": [TWO_STEPS],
    **{f"zero{stage}": [TWO_STEPS, ZERO(stage)] for stage in (1, 2, 3)},
    "graph-zero3": [GRAPH, ZERO(3)],
    "tensor": [TENSOR, "train.checkpointer={consolidated:True,background:True}"],
    "sequence": [TENSOR, SEQUENCE],
    "graph-sequence": [GRAPH, TENSOR, SEQUENCE],
    "graph-stages": [
        GRAPH,
        PIPELINE,
        "model.cfg.hidden_layers=3",
        "train.dist.custom_pipeline_stage_id=[0,0,1]",
    ],
    "stages": [PIPELINE, FOUR_LAYERS, "train.dist.custom_pipeline_stage_id=[0,0,0,1]"],
    "more-layers": [PIPELINE, FOUR_LAYERS, "train.dist.pipeline_num_layers=6"],
    "chunks": [
        PIPELINE,
        TWO_STEPS,
        "model.cfg.hidden_layers=6",
        "train.dist={pipeline_schedule:interleaved,pipeline_chunks:3}",
    ],
    **{
        name: [
            PIPELINE,
            FOUR_LAYERS,
            "train.num_accumulation_steps=4",
            f"train.dist.pipeline_schedule={name}",
        ]
        for name in SCHEDULES
    },
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("switches")
    run_ranks(2, Path(__file__).with_name("on_two_ranks.py"), root, json.dumps(CASES), timeout=1200)
    return root


def seen(root, case, rank=0):
    return json.loads((root / case / f"seen{rank}.json").read_text())


def forwards(root, case):
    events = [event for event in seen(root, case)["events"] if event["kind"] == "F"]
    assert {event["lazy"] for event in events} == {case.startswith("graph")}
    return events


@pytest.mark.parametrize(
    ("case", "tokens", "weight_share"),
    [
        ("data", 16, 1),
        ("tensor", 64, 0.5),
        ("sequence", 32, 0.5),
        ("graph-sequence", 32, 0.5),
    ],
)
def test_what_data_tensor_and_sequence_parallelism_split(root, case, tokens, weight_share):
    rows, positions, width = forwards(root, case)[0]["shard"]
    assert (rows * positions, width) == (tokens, 32)  # what one rank's norm works on
    assert seen(root, case)["weight_shares"] == [weight_share]


@pytest.mark.parametrize(
    ("case", "state", "gradients", "weights"),
    [("data", 1, 1, 1), ("zero1", 0.5, 1, 1), ("zero2", 0.5, 0.5, 1), ("zero3", 0.5, 0.5, 0.5)],
)
def test_what_each_zero_stage_splits(root, case, state, gradients, weights):
    assert seen(root, case)["state_share"] == pytest.approx(state, abs=0.01)
    assert forwards(root, case)[1]["gradient_share"] == gradients  # as the first micro-batch left them
    assert seen(root, case)["weight_shares"] == [weights]


def test_zero_splits_weights_and_state_between_a_graphs_updates(root):
    assert forwards(root, "graph-zero3")
    assert seen(root, "graph-zero3")["state_share"] == pytest.approx(0.5, abs=0.01)
    assert seen(root, "graph-zero3")["weight_shares"] == [0.5]


@pytest.mark.parametrize(
    ("case", "owners"),
    [
        ("1f1b", [0, 0, 1, 1]),
        ("stages", [0, 0, 0, 1]),
        ("graph-stages", [0, 0, 1]),
        ("more-layers", [0, 0, 0, 1]),
        ("interleaved", [0, 1, 0, 1]),
        ("chunks", [0, 1, 0, 1, 0, 1]),
        ("dualpipev", [0, 1, 1, 0]),
    ],
)
def test_which_pipeline_rank_holds_and_runs_each_layer(root, case, owners):
    ran_on = {event["layer"]: event["ranks"] for event in forwards(root, case)}
    assert ran_on == {layer: [owner] for layer, owner in enumerate(owners)}
    for rank in 0, 1:
        assert seen(root, case, rank)["weight_shares"] == [owner == rank for owner in owners]


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_rank_works_in_the_order_of_the_schedule(root, name):
    schedule = build_schedule(name, 2, 4)
    layers_per_stage = 4 // schedule.stages
    for rank, actions in enumerate(schedule.actions):
        # Whether the stage has weight gradients yet shows that a split backward pass really defers them.
        expected, with_gradients = [], set()
        for kind, stage, _ in actions:
            if kind != "W":
                expected.append(("F" if kind == "F" else "B", stage, stage in with_gradients))
            if kind in "BW":
                with_gradients.add(stage)
        assert expected == [
            (event["kind"], event["layer"] // layers_per_stage, event["gradient_share"] is not None)
            for event in seen(root, name, rank)["events"]
            if event["ranks"] == [rank] and event["layer"] % layers_per_stage == 0
        ]


def test_a_consolidated_checkpoint_is_one_file(root):
    files = {
        case: len(list(root.glob(f"{case}/model_final/*.safetensors"))) for case in ("tensor", "sequence")
    }
    assert files == {"tensor": 1, "sequence": 2}


def test_a_background_checkpoint_is_written_by_another_thread(root):
    assert "background" in seen(root, "tensor")["writers"]
    assert seen(root, "sequence")["writers"] == ["main"]
