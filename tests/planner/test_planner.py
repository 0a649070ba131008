"""`libai plan`. How close its estimates come to real runs is for benchmarks/planner_*.py."""

import json
from dataclasses import asdict, replace

import pytest

from benchmarks.measure import sizes
from libai import cli, parallel
from libai.config import LazyConfig
from libai.engine import DefaultTrainer
from libai.engine.plan import plan_run
from libai.engine.settings import RunSettings
from libai.engine.startup import check_sections
from libai.errors import ConfigError
from libai.parallel.mesh import Mesh
from libai.planner import estimate
from libai.planner.answer import search_for
from libai.planner.machine import read_machine
from libai.planner.survey import survey
from libai.runtime import flow
from tests.ranks import ROOT, run_ranks

A100 = read_machine("a100")
CONFIG = """
from benchmarks.gpt import dataloader, graph, optim, train
from configs.common.models.{} import {} as model
dataloader["train"].dataset.update(length=64, vocab_size=256)
train.global_batch_size = 16
"""
OWN = """
from benchmarks.gpt import graph, optim, train
from libai.config import LazyCall
from libai.runtime import nn

class Mine(nn.Module):
    def __init__(self, convolves=False):
        super().__init__()
        print("building")
        self.first = nn.Conv1d(8, 32, 3) if convolves else nn.Linear(8, 32)
        self.second = nn.Linear(32, 4)

model, dataloader = LazyCall(Mine)(convolves=False), dict(train=None)
train.global_batch_size = 8
"""
SMALL = ["model.cfg.hidden_layers=8", "model.cfg.vocab_size=256", "model.cfg.max_seq_length=64"]


@pytest.fixture
def config(tmp_path):
    def write(family="gpt", name="pretrain_model", text=None):
        (path := tmp_path / "config.py").write_text(text or CONFIG.format(family, name))
        return str(path)

    return write


def loaded(path, overrides=()):
    cfg = LazyConfig.apply_overrides(LazyConfig.load(path), list(overrides))
    check_sections(cfg, trains=True)
    return cfg


def planned(capsys, *args):
    assert cli.main(["plan", *map(str, args), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *args):
    assert cli.main(["plan", *map(str, args)]) != 0
    return capsys.readouterr().err


def test_a_gpt_has_the_flops_of_the_published_formula(config):
    model = survey(loaded(config(), SMALL))
    work = [piece.work for _, piece in model.pieces]
    layers, length, width, vocabulary = 8, 64, 384, 256
    forward = layers * (24 * length * width**2 + 4 * length**2 * width) + 2 * length * width * vocabulary
    assert sum(w.split_flops + w.whole_flops + w.attention_flops for w in work) == forward
    assert (model.layers, model.tensor_sizes, model.state_copies) == (8, 12, 2)


def test_the_shape_has_the_parameters_of_the_real_model():
    cfg = loaded(str(ROOT / "configs" / "deepseek_quickstart.py"))
    model = survey(cfg)
    with parallel.using_mesh(Mesh()):
        assert model.parameters == sum(p.numel() for p in DefaultTrainer.build_model(cfg).parameters())
    assert (model.length, model.experts, model.traceable) == (64, 16, False)


def test_deepseek_v3_is_planned_without_its_memory_and_refused_on_one_host(config, capsys):
    message = refusal(capsys, config("deepseek_v3"), 8, "--machine", "a100", "--length", 64)
    assert "671,026,404,352 parameters" in message and "80.00 GiB" in message
    assert "largest part is the optimizer" in message


def test_the_search_finds_what_trying_every_layout_finds(config):
    cfg = loaded(config(), SMALL)
    model, scarce = survey(cfg), replace(A100, devices_per_host=2, memory_gib=0.12, process_gib=0.001)
    search = search_for(cfg, [], model, scarce, 4)
    roomy = search_for(cfg, [], model, replace(scarce, memory_gib=80), 4)
    every = [layout for *_, split in roomy._bounds for layout in roomy._layouts(split)]
    fitting = [layout for layout in every if layout.bytes_by_rank.max() <= search.limit]
    assert 0 < len(fitting) < len(every) and roomy.fastest(1)[0].bytes_by_rank.max() > search.limit
    assert search.fastest(1)[0].seconds == pytest.approx(min(layout.seconds for layout in fitting))
    assert search.smallest().bytes_by_rank.max() == min(layout.bytes_by_rank.max() for layout in every)


@pytest.mark.parametrize("schedule", estimate.STEADY_SCHEDULES)
def test_a_short_update_stands_for_a_long_one(schedule, config, monkeypatch):
    given = ["train.global_batch_size=40", "train.train_micro_batch_size=1", "graph.enabled=False"]
    given += ["train.dist.pipeline_parallel_size=4", f"train.dist.pipeline_schedule={schedule}"]
    cfg = loaded(config(), SMALL + given)
    search = search_for(cfg, given, survey(cfg), A100, 4)
    (short,) = search.fastest(1)
    monkeypatch.setattr(estimate, "STEADY_SCHEDULES", ())
    whole = estimate.Layout(search.estimator, short.split, short.staging)
    assert (short.played, whole.played) == (8, 40)
    assert short.seconds == pytest.approx(whole.seconds, rel=0.03)
    assert list(short.bytes_by_rank) == list(whole.bytes_by_rank)


def test_the_overrides_give_the_layouts_at_the_configs_batch(capsys):
    path = str(ROOT / "configs" / "deepseek_quickstart.py")
    records = planned(capsys, path, 4, "--machine", "a100", "--top", 100)
    seconds = [record["step_seconds"] for record in records]
    assert seconds == sorted(seconds) and len(records) > 10
    cfg = loaded(path)
    for record in records:
        run = LazyConfig.apply_overrides(cfg.copy(), record["overrides"])
        plan = plan_run(RunSettings.read(run), A100.cluster(4), 4)
        assert plan.global_batch_size == 16 and not plan.notes
        assert f"micro-batch {plan.micro_batch_size} x {plan.accumulation_steps}, eager" in record["layout"]
        for axis in "data", "context", "tensor", "pipeline":
            assert (f"{axis} {plan.mesh.size(axis)}" in record["layout"]) == (plan.mesh.size(axis) > 1)
        assert sum(record["time_parts"].values()) == pytest.approx(record["step_seconds"])


def test_keys_on_the_command_line_are_kept(config, capsys):
    args = config(), 4, "--machine", "a100", "--top", 9, *SMALL
    given = "train.dist={tensor_parallel_size:2}", "train.activation_checkpoint.enabled=True"
    for record in planned(capsys, *args, *given):
        assert "tensor 2" in record["layout"] and "recomputation" in record["layout"]
    assert "with the given train.dist.tensor" in refusal(capsys, *args, "train.dist.tensor_parallel_size=3")


def test_on_a_cpu_a_graph_is_planned_only_where_a_run_would_use_one(config):
    def modes(*given):
        cfg = loaded(config(), [*SMALL, *given])
        machine = replace(A100, device="cpu")
        search = search_for(cfg, given, survey(cfg), machine, 2)
        return {(x.split.data, x.split.graph) for x in search.fastest(9) if x.split.context == 1}

    assert modes("graph.enabled=True", "train.zero_optimization.enabled=False") == {(2, True), (1, False)}
    assert modes("graph.enabled=True", "train.zero_optimization.enabled=True") == {(2, False), (1, False)}
    assert modes("graph.required=True") == {(2, True), (1, True)}


@pytest.mark.parametrize(
    "width, length, batch, graph, fastest",
    [(128, 64, 16, True, "data"), (128, 64, 16, False, "data"), (768, 32, 4, True, "tensor")],
)
def test_on_a_cpu_the_first_choice_is_the_layout_that_was_measured_fastest(
    width, length, batch, graph, fastest, config
):
    """Two of the GPTs of benchmarks/planner_choice.py, on the host of docs/planning.md."""
    rates = dict(tflops=0.13, memory_gb_per_s=16, link_gb_per_s=7.4, link_efficiency=0.15, latency_us=200)
    xeon = replace(A100, device="cpu", devices_per_host=2, matmul_efficiency=1, op_us=14, **rates)
    given = [sizes(4, width, 4, length, 256), f"train.global_batch_size={batch}", f"graph.enabled={graph}"]
    cfg = loaded(config(), given)
    (first,) = search_for(cfg, [], survey(cfg, length), xeon, 2).fastest(1)
    assert getattr(first.split, fastest) == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_layout_on_a_cpu_has_a_time_above_its_bounds(ranks, config):
    cfg = loaded(config(), SMALL)
    search = search_for(cfg, [], survey(cfg), replace(A100, device="cpu"), ranks)
    for seconds, _, split in search._bounds:
        for layout in search._layouts(split):
            assert layout.seconds * 1.001 >= max(seconds, layout.at_least())


def test_zero_and_the_optimizer_decide_the_memory(config, capsys):
    def parts(*given):
        args = config(), 4, "--machine", "a100", "train.dist.data_parallel_size=4", "graph.enabled=False"
        return planned(capsys, *args, *SMALL, *given)[0]["memory_parts"]

    plain = parts("train.zero_optimization.enabled=False")
    assert plain["optimizer"] == 2 * plain["weights"] == 2 * plain["gradients"]
    sharded = parts("train.zero_optimization={enabled:True,stage:3}")
    assert sharded["weights"] == pytest.approx(plain["weights"] / 4, rel=0.02)
    adapted = parts("train.zero_optimization.enabled=False", "train.lora.rank=2")
    assert adapted["optimizer"] < plain["optimizer"] / 50


def test_a_users_model_is_planned_or_refused_with_what_to_give(config, capsys):
    args = config(text=OWN), 2, "--machine", "a100"
    assert "--length N" in refusal(capsys, *args)
    assert "--dry-run" in refusal(capsys, *args, "--length", 1, "model.convolves=True")
    (record,) = planned(
        capsys, *args, "--length", 1
    )  # it has no stages, and nothing for tensor ranks to share
    assert record["layout"].startswith("data 2")
    assert record["memory_parts"]["weights"] == 4 * (8 * 32 + 32 + 32 * 4 + 4)


def test_this_host_is_measured_and_its_file_gives_the_same_plan(config, capsys, tmp_path):
    if flow.cuda.is_available():
        pytest.skip("only a CPU is measured")
    args, file = (config(), 2, *SMALL), tmp_path / "here.json"
    assert planned(capsys, *args, "--save-machine", file) == planned(capsys, *args, "--machine", file)


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(version=2), "version 2"),
        (dict(version="1"), "without quotes"),
        (dict(devices_per_host=7.5), "a whole number"),
        (dict(tflops=None), "lacks tflops"),
        (dict(tflops="19,5"), "tflops must be a number"),
        (dict(link_efficiency=80), "at most 1"),
        (dict(memory_gb=80), "unknown key 'memory_gb'"),
    ],
)
def test_a_wrong_machine_file_is_refused(change, message, tmp_path):
    (file := tmp_path / "machine.json").write_text(json.dumps({"version": 1, **asdict(A100), **change}))
    with pytest.raises(ConfigError, match=message):
        read_machine(str(file))


def test_a_machine_file_that_was_edited(tmp_path):
    text = json.dumps({"version": 1.0, **asdict(A100), "devices_per_host": 8.0})
    (file := tmp_path / "machine.json").write_text(text)
    assert repr(read_machine(str(file))) == repr(A100)
    for ending, message in (', "tflops": 30}', "a key twice"), (",}", "no comma after the last"):
        file.write_text(text[:-1] + ending)
        with pytest.raises(ConfigError, match=message):
            read_machine(str(file))


@pytest.mark.full_matrix
def test_the_first_choice_trains(capsys, tmp_path):
    path = ROOT / "configs" / "deepseek_quickstart.py"
    options = [*planned(capsys, path, 2)[0]["overrides"], f"train.output_dir={tmp_path}"]
    run_ranks(2, ROOT / "tools" / "train_net.py", "--config-file", path, "--dry-run", *options)


def test_a_bitwise_run_keeps_its_micro_batch_and_stays_within_what_the_key_covers(config):
    cfg = loaded(config(), [*SMALL, "train.bitwise=True", "train.train_micro_batch_size=2"])
    layouts = search_for(cfg, [], survey(cfg), replace(A100, device="cpu"), 4).fastest(100)
    assert {layout.split.data for layout in layouts} == {1, 2, 4}
    assert {(each.split.micro_batch, each.split.tensor, each.split.context) for each in layouts} == {
        (2, 1, 1)
    }
