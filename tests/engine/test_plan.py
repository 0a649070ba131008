import subprocess
import sys

import pytest

from libai.config import LazyConfig, get_config
from libai.config.check import with_defaults
from libai.engine import DefaultTrainer, default_setup, planning
from libai.engine.default import builds_own_graph
from libai.engine.length import resolve_length
from libai.engine.plan import Cluster, _batch_sizes, plan_run
from libai.engine.settings import RunSettings
from libai.errors import ConfigError, ModelError
from libai.models.utils import GraphBase
from libai.native.gpus import Card, Gpus
from libai.parallel.mesh import LayoutSettings, Mesh, assign_layers, parallel_sizes
from tests.logs import logged
from tests.ranks import ROOT
from tests.runs import GPT
from tests.tiny.own_graph import OwnGraph


def config(*options):
    return LazyConfig.apply_overrides(get_config("common/train.py"), options)


def sizes(micro, steps, whole, ranks, shrink=False):
    cfg = config()
    cfg.train.update(train_micro_batch_size=micro, num_accumulation_steps=steps, global_batch_size=whole)
    cfg.train.shrink_micro_batch = shrink
    return _batch_sizes(RunSettings.read(cfg), ranks)


def resolve_plan(cfg):
    return plan_run(RunSettings.read(cfg), Cluster(cpu_amp_obstacle="no such instructions"))


def test_a_plan_for_a_large_cluster_needs_neither_oneflow_nor_ranks():
    code = """
import sys
from libai.engine.plan import Cluster, plan_run
from libai.engine.settings import RunSettings
from libai.native.gpus import Gpus
from libai.parallel.mesh import LayoutSettings
layout = LayoutSettings(tensor_parallel_size=8, pipeline_parallel_size=4, pipeline_schedule="dualpipev")
plan = plan_run(RunSettings(layout, 2, None, 1024), Cluster(1024, 128, Gpus(obstacle="")), num_layers=64)
assert (plan.mesh.data_parallel_size, plan.accumulation_steps, plan.use_graph) == (32, 16, False)
assert "oneflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_the_plan_is_made_once_unless_the_script_edits_the_config(tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(planning, "plan_run", lambda *given: made.append(given) or plan_run(*given))
    monkeypatch.setattr("libai.utils.failure.install", lambda: None)  # it would take over pytest's exceptions
    cfg = LazyConfig.apply_overrides(LazyConfig.load(GPT), [f"train.output_dir={tmp_path}"])
    default_setup(cfg)
    assert DefaultTrainer(cfg).graph_train is not None and len(made) == 1
    cfg.graph.enabled = False
    assert DefaultTrainer(cfg).graph_train is None and len(made) == 2


def test_a_required_graph_is_never_given_up():
    layout = LayoutSettings(pipeline_parallel_size=2, pipeline_schedule="gpipe")
    assert "so it runs eagerly" in plan_run(RunSettings(layout, 1, 2), Cluster(2), 4).notes[0]
    with pytest.raises(ConfigError, match="graph.required is set, but .* the gpipe schedule"):
        plan_run(RunSettings(layout, 1, 2, graph_required=True), Cluster(2), 4)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        (LayoutSettings(tensor_parallel_size=2), "tensor ranks"),
        (LayoutSettings(pipeline_parallel_size=2), "pipeline needs more memory"),
        (LayoutSettings(zero_stage=1), "ZeRO"),
    ],
)
def test_a_cpu_runs_eagerly_where_a_graph_is_worse_unless_one_is_asked_for(layout, reason):
    plan = plan_run(RunSettings(layout, 1, 2), Cluster(2), 4)
    (note,) = plan.notes
    assert not plan.use_graph and reason in note and "graph.required=True" in note
    for asked in dict(graph_required=True), dict(own_graph=True):
        assert plan_run(RunSettings(layout, 1, 2, **asked), Cluster(2), 4).use_graph
    assert plan_run(RunSettings(layout, 1, 2), Cluster(2, gpus=Gpus(obstacle="")), 4).use_graph
    assert not plan_run(RunSettings(layout, 1, 2, graph=False), Cluster(2), 4).notes


def test_a_trainer_with_its_own_build_graph_gets_a_graphs_plan(monkeypatch):
    class Building(DefaultTrainer):
        @classmethod
        def build_graph(cls, *arguments, **options):
            return super().build_graph(*arguments, **options)

    monkeypatch.setattr(planning.parallel, "get_world_size", lambda: 2)
    monkeypatch.setattr(planning.parallel, "set_mesh", lambda mesh: None)  # there is no second rank
    monkeypatch.setattr(planning, "_in_force", None)
    options = "train.zero_optimization={enabled:True,stage:2}", "graph.enabled=True", "graph.required=False"
    cfg = with_defaults(LazyConfig.apply_overrides(LazyConfig.load(GPT), options))
    for trainer, is_graph in (DefaultTrainer, False), (Building, True), (DefaultTrainer, False):
        with logged() as messages:
            assert planning.plan_for_trainer(cfg, builds_own_graph(trainer)).use_graph == is_graph
        assert any("ZeRO 2 and 3 use as much" in message for message in messages) == is_graph


@pytest.mark.parametrize("ranks, zero_stage", [(1, 0), (1, 3), (4, 0)])
def test_one_rank_and_plain_data_parallelism_are_graphs(ranks, zero_stage):
    assert plan_run(RunSettings(LayoutSettings(zero_stage=zero_stage), 1), Cluster(ranks)).use_graph


@pytest.mark.parametrize("kind", ["train_graph", "eval_graph"])
def test_a_graph_class_of_the_users_own_is_noticed(kind):
    cfg, found = LazyConfig.load(GPT), []
    for target in cfg.graph[kind]._target_, GraphBase, OwnGraph, "tests.tiny.own_graph.OwnGraph":
        cfg.graph[kind]._target_ = target
        found.append(RunSettings.read(cfg).own_graph)
    assert found == [False, False, True, True]


def test_a_ranks_place_on_each_named_axis():
    mesh = Mesh(3, 2, 2, stage_owners=(0, 1))
    assert [mesh.coordinate(axis, 11) for axis in ("pipeline", "data", "tensor")] == [1, 2, 1]
    assert (mesh.axes, mesh.first_ranks("data"), Mesh(1, 2).axes) == (
        ("data", "tensor"),
        [0, 2, 4],
        ("tensor",),
    )


def test_the_missing_batch_size_is_derived():
    assert sizes(4, None, None, 2) == (4, 1)
    assert sizes(4, 3, None, 2) == sizes(4, None, 24, 2) == sizes(None, 3, 24, 2) == (4, 3)
    assert sizes(None, None, 24, 2) == (12, 1)
    assert sizes(8, None, 24, 2, shrink=True) == (6, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((4, 2, 24, 2), "train_micro_batch_size=4 train.num_accumulation_steps=3"),
        ((8, None, 24, 2), "train_micro_batch_size=6 train.num_accumulation_steps=2"),
        ((None, 5, 24, 2), "num_accumulation_steps \\(5\\)"),
        ((None, None, 8, 3), "global batch of 9, or one of these data sizes: \\[1, 2, 4, 8\\]"),
        ((0, None, None, 1), "train_micro_batch_size must be a whole number"),
        ((None, None, None, 1), "Set train.train_micro_batch_size"),
    ],
)
def test_a_batch_that_does_not_split_is_refused_with_one_that_would(given, message):
    with pytest.raises(ConfigError, match=message):
        sizes(*given)


def test_the_data_size_fills_the_ranks_and_nothing_is_clamped():
    assert parallel_sizes(LayoutSettings(data_parallel_size=1, tensor_parallel_size=2), 8) == (4, 1, 2, 1)
    assert parallel_sizes(LayoutSettings(data_parallel_size=None, pipeline_parallel_size=4), 8) == (
        2,
        1,
        1,
        4,
    )
    with pytest.raises(
        ConfigError, match="= 8 ranks, but the run has 4.*tensor_parallel_size=4, pipeline_parallel_size=1"
    ):
        parallel_sizes(LayoutSettings(tensor_parallel_size=8), 4)
    with pytest.raises(ConfigError, match="data_parallel_size=4"):
        parallel_sizes(LayoutSettings(data_parallel_size=2), 4)


def test_ranks_count_tensor_then_data_then_stage():
    mesh = Mesh(2, 2, 2, stage_owners=(0, 1), layer_stages=(0, 1, 1))
    assert (mesh.get_layer_ranks(0), mesh.get_layer_ranks(-1)) == ([[0, 1], [2, 3]], [[4, 5], [6, 7]])
    with pytest.raises(ModelError, match="layer_idx=3, but train.dist.pipeline_num_layers is 3"):
        mesh.get_layer_ranks(3)


@pytest.mark.parametrize(
    ("layers", "owners", "stages"),
    [(5, (0, 1), "00111"), (8, (0, 1, 2, 3), "00112223"), (8, (0, 1, 1, 0), "00112233")],
)
def test_layers_are_shared_out(layers, owners, stages):
    assert "".join(map(str, assign_layers(layers, None, owners))) == stages


@pytest.mark.parametrize("custom", [[0, 1, 0, 1], [0, 0, 1], [0, 0, 0, 0], [0, 0, 1, 2], [0, 0, 1, "1"]])
def test_a_bad_stage_list_is_refused(custom):
    with pytest.raises(ConfigError, match=r"like \[0, 0, 1, 1\]"):
        assign_layers(4, custom, (0, 1))


def test_too_few_layers_are_refused():
    with pytest.raises(ConfigError, match="4 stages .* only 3 layers.*pipeline_parallel_size=1"):
        assign_layers(3, None, (0, 1, 1, 0))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("train.dist.pipeline_schedule=dualpipe", "gpipe, 1f1b, interleaved, zero_bubble, dualpipev"),
        ("train.zero_optimization={enabled:True,stage:4}", "must be 1, 2 or 3"),
        ("train.dist.device_type=npu", "cpu or cuda"),
        ("train.amp.dtype=fp16", '"bfloat16", "float16" or None'),
        ("train.start_iter=5", "--resume"),
        ("train.warmup_ratio=100", "warmup_ratio must be a number from 0 to 1"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(option, message):
    with pytest.raises(ConfigError, match=message):
        resolve_plan(config(option))


def test_settings_without_effect_are_named():
    options = (
        "train.amp.enabled=True",
        "train.zero_optimization.enabled=True",
        "train.dist.sequence_parallel=True",
    )
    notes = " ".join(resolve_plan(config(*options, "train.dist.pipeline_schedule=gpipe")).notes)
    assert all(word in notes for word in ("float32", "ZeRO", "Sequence parallelism", "pipeline_schedule"))


def notes_on(capabilities, *options):
    gpus = Gpus(tuple(Card("A card", (major, 0), 2**34) for major in capabilities), "")
    cluster = Cluster(len(capabilities), gpus=gpus) if capabilities else Cluster(cpu_amp_obstacle="too old")
    return " ".join(plan_run(RunSettings.read(config(*options)), cluster).notes)


@pytest.mark.parametrize(
    "capabilities, option, note",
    [
        ([8], "train.amp.enabled=True", "in bfloat16"),
        ([8, 7], "train.amp.enabled=True", "in float16, with a dynamic loss scale"),
        ([8], "train.amp={enabled:True,dtype:float16}", "in float16"),
        ([], "train.amp={enabled:True,dtype:float16}", "only imitates float16"),
        ([8], "train.amp.dtype=float16", "train.amp.dtype has no effect"),
        ([8], "train.native_dropout=True", "masks depend on the layout"),
        ([], "train.native_dropout=True", "train.native_dropout has no effect"),
    ],
)
def test_the_notes_name_the_arithmetic_that_the_cards_allow(capabilities, option, note):
    assert note in notes_on(capabilities, option)


def test_bfloat16_is_refused_if_one_card_lacks_it():
    with pytest.raises(ConfigError, match="older .A card, compute capability 7.0"):
        notes_on([8, 7], "train.amp={enabled:True,dtype:bfloat16}")


def test_epochs_become_iterations():
    cfg = config(
        "train.global_batch_size=8",
        "train.train_iter=0",
        "train.train_epoch=3",
        "train.warmup_ratio=0.1",
        "train.evaluation.eval_after_n_epoch=1",
    )
    resolve_length(cfg, 79)
    assert (cfg.train.train_iter, cfg.train.warmup_iter, cfg.train.evaluation.eval_period) == (30, 3, 10)
