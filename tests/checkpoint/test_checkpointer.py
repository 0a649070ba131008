import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from libai.errors import CheckpointError, ConfigError
from libai.runtime import flow, nn
from libai.scheduler import WarmupCosineLR
from libai.utils.checkpoint import Checkpointer
from tests.checkpoint.states import (
    Holder,
    assert_equal,
    data_files,
    flip_last_byte,
    folders,
    network,
    truncate,
    update,
    weights,
)
from tests.logs import logged


@pytest.fixture
def log():
    with logged() as messages:
        yield messages


def trainee(seed, folder, make_optimizer, **options):
    model = network(seed)
    optimizer = make_optimizer(list(model.parameters())[:: 1 if seed else -1])
    scheduler = WarmupCosineLR(optimizer, max_iter=6, warmup_factor=0.1, warmup_iter=3)
    return Checkpointer(model, folder, optimizer=optimizer, lr_scheduler=scheduler, **options)


def run(checkpointer, steps):
    for step in steps:
        update(checkpointer.model, checkpointer.checkpointables["optimizer"], step)
        checkpointer.checkpointables["lr_scheduler"].step()


@pytest.mark.parametrize("options", [{}, dict(consolidated=True), dict(background=True, chunk_bytes=8)])
@pytest.mark.parametrize(
    "make_optimizer",
    [lambda p: flow.optim.AdamW(p, lr=0.1), lambda p: flow.optim.SGD(p, lr=0.1, momentum=0.9)],
    ids=["adamw", "sgd"],
)
def test_resuming_continues_bit_for_bit_whatever_the_parameter_order(tmp_path, make_optimizer, options):
    unbroken = trainee(0, tmp_path, make_optimizer, **options)
    run(unbroken, range(2))
    unbroken.save("any name", iteration=1, note="é")
    run(unbroken, range(2, 6))  # a background save must not see these
    unbroken.wait()

    resumed = trainee(1, tmp_path, make_optimizer)
    assert resumed.resume_or_load("") == {"iteration": 1, "iter": 2, "note": "é"}
    run(resumed, range(2, 6))
    assert_equal(resumed.model, unbroken.model)


def test_hyperparameters_come_from_the_config_and_another_optimizer_is_refused(tmp_path):
    first = trainee(0, tmp_path, lambda p: flow.optim.AdamW(p, weight_decay=0.5))
    run(first, range(2))
    first.save("a", iteration=1)
    second = trainee(1, tmp_path, lambda p: flow.optim.AdamW(p, weight_decay=0.25))
    second.resume_or_load("")
    assert second.checkpointables["optimizer"].param_groups[0]["weight_decay"] == 0.25

    other = trainee(1, tmp_path, flow.optim.SGD)
    with pytest.raises(CheckpointError, match="trained with AdamW, and this run uses SGD"):
        other.resume_or_load("")
    assert_equal(other.model, network(1))
    assert "iter" not in other.load(tmp_path / "a", checkpointables=[])
    assert_equal(other.model, first.model)


def test_a_compiled_graph_sees_loaded_weights(tmp_path):
    Checkpointer(network(0), tmp_path).save("a")
    model, inputs = network(1), flow.ones(2, 5)

    class Graph(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = model

        def build(self, x):
            return self.model(x)

    graph = Graph()
    graph(inputs)
    Checkpointer(model).load(tmp_path / "a")
    np.testing.assert_allclose(graph(inputs).numpy(), network(0)(inputs).numpy(), rtol=1e-6)


def test_tied_weights_are_stored_once_and_also_fill_an_untied_model(tmp_path):
    tied, untied = (
        nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)),
        nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)),
    )
    tied[1].weight = tied[0].weight
    Checkpointer(tied, tmp_path).save("a")
    stored = load_file(data_files(tmp_path / "a")[0])
    assert sorted(stored) == ["model/0.bias", "model/0.weight", "model/1.bias"]
    np.testing.assert_array_equal(stored["model/0.weight"], tied[0].weight.numpy())
    Checkpointer(untied).load(tmp_path / "a")
    assert_equal(untied, tied)


def test_a_wrappers_prefix_is_dropped_either_way(tmp_path):
    def wrapped(seed):
        wrapper = nn.Module()
        wrapper.module = network(seed)
        return wrapper

    Checkpointer(wrapped(0), tmp_path).save("a")
    for model in network(1), wrapped(1):
        Checkpointer(model).load(tmp_path / "a")
        assert_equal(getattr(model, "module", model), network(0))


def test_missing_and_misshapen_weights_need_permission(tmp_path, log):
    Checkpointer(network(0), tmp_path).save("a")
    model = network(1, head=7)
    model.add_module("adapter", nn.Linear(7, 2))
    before = weights(model)
    for allowed in (), ["head.*"]:
        with pytest.raises(
            CheckpointError, match="(?s)adapter.weight: not in the checkpoint.*allow_missing"
        ) as e:
            Checkpointer(model, allow_missing=allowed).load(tmp_path / "a")
        assert ("head.weight: (3, 4) in the checkpoint, (7, 4) here" in str(e.value)) == (not allowed)
        assert_equal(model, before)
    for allowed in ["head.*", "adapter.*"], True:
        Checkpointer(model, allow_missing=allowed).load(tmp_path / "a")
        assert_equal(model, before | {k: v for k, v in weights(network(0)).items() if k.startswith("body")})
    assert "keep their initial values" in "\n".join(log)

    with pytest.raises(CheckpointError, match="Not one weight fits"):
        Checkpointer(nn.Linear(2, 2), allow_missing=True).load(tmp_path / "a")


def test_unexpected_weights_are_logged(tmp_path, log):
    Checkpointer(network(0), tmp_path).save("a")
    model = nn.Sequential()
    model.add_module("body", nn.Linear(5, 4))
    Checkpointer(model).load(tmp_path / "a")
    assert "does not use:\n  head.weight\n  head.bias" in "\n".join(log)


def test_floating_types_convert_on_loading(tmp_path, log):
    def holding(values, dtype):
        model = nn.Module()
        model.register_buffer("values", flow.tensor(values).to(dtype))
        return model

    # bfloat16 has 8 bits of precision, and a tie goes to the even neighbour.
    Checkpointer(holding([1 + 2**-8, 1 + 3 * 2**-8, -3.0, math.inf], flow.float32), tmp_path).save("wide")
    narrow, wide = holding([0.0] * 4, flow.bfloat16), holding([0.0] * 4, flow.float64)
    Checkpointer(narrow).load(tmp_path / "wide")
    Checkpointer(narrow, tmp_path).save("narrow")
    Checkpointer(wide).load(tmp_path / "narrow")
    assert wide.values.numpy().tolist() == [1, 1 + 2**-6, -3, math.inf]
    assert "values: F32 to BF16" in "\n".join(log)
    with pytest.raises(CheckpointError, match="F32 in the checkpoint, I64 here"):
        Checkpointer(holding([0] * 4, flow.int64)).load(tmp_path / "wide")


def test_any_objects_state_comes_back_as_it_was(tmp_path):
    state = {
        "numbers": [1, 2**80, 0.1, math.inf, -math.inf, math.nan, None, True, np.float32(0.5)],
        "tuple": (1, ("$", "x")),
        "keys": {1: "a", (2, 3): "b", "$": "float"},
        "arrays": [
            np.arange(12, dtype=np.uint32).reshape(3, 4).T,
            np.array(2.5),
            np.zeros((0, 3)),
            np.eye(2) > 0,
        ],
        "a/b": np.ones(2),
        "a": {"b": np.zeros(2)},
    }
    tensors = [flow.arange(6).view(2, 3).t(), flow.tensor(1.5), flow.ones(3, dtype=flow.bfloat16)]
    Checkpointer(network(0), tmp_path, chunk_bytes=8, one=Holder(state), two=Holder(tensors)).save(
        "a", x=math.inf
    )
    json.loads((tmp_path / "a/manifest.json").read_text(), parse_constant=pytest.fail)

    one, two = Holder(), Holder()
    assert Checkpointer(network(0), one=one, two=two).load(tmp_path / "a") == {"x": math.inf}
    np.testing.assert_equal(one.state, state)
    assert one.state["tuple"] == (1, ("$", "x")) and one.state["arrays"][0].dtype == np.uint32
    for found, expected in zip(two.state, tensors, strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_array_equal(found.numpy(), expected.numpy(), strict=True)


def circular():
    state = []
    state.append(state)
    return state


@pytest.mark.parametrize(
    "value, message",
    [
        ([0, Path()], "hook/key/1 is a PosixPath"),
        (np.array(["text"]), "hook/key has the dtype <U4"),
        (circular(), "hook/key/0/0.* contains itself"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_key(tmp_path, value, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(network(0), tmp_path, hook=Holder({"key": value})).save("a")
    assert folders(tmp_path) == []


def test_loading_only_some_checkpointables(tmp_path, log):
    Checkpointer(network(0), tmp_path, one=Holder(1), two=Holder(2)).save("a", iteration=4)
    holders = dict(one=Holder(), two=Holder(), new=Holder("mine"))
    checkpointer = Checkpointer(network(1), **holders)
    assert checkpointer.load(tmp_path / "a", ["two"])["iter"] == 5
    assert [holder.state for holder in holders.values()] == [None, 2, "mine"]
    with pytest.raises(CheckpointError, match="has no checkpointable 'new'"):
        checkpointer.load(tmp_path / "a", ["new"])
    checkpointer.load(tmp_path / "a")
    assert "no state for new, which starts afresh" in "\n".join(log) and holders["one"].state == 1


def save_three(folder):
    for seed in range(3):
        Checkpointer(network(seed), folder).save(f"model_{seed:07d}", iteration=seed)
    return folder / "model_0000002"


DAMAGE = {
    "truncated": lambda folder: truncate(data_files(folder)[0]),
    "flipped": lambda folder: flip_last_byte(data_files(folder)[0]),
    "shard deleted": lambda folder: data_files(folder)[0].unlink(),
    "manifest truncated": lambda folder: truncate(folder / "manifest.json"),
    "manifest deleted": lambda folder: (folder / "manifest.json").unlink(),
    "manifest altered": lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace('"iteration":2', '"iteration":3')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_never_half_loaded_and_passed_over(tmp_path, log, damage):
    DAMAGE[damage](newest := save_three(tmp_path))
    checkpointer = Checkpointer(network(9), tmp_path)
    with pytest.raises(CheckpointError, match="model_0000002"):
        checkpointer.load(newest)
    assert_equal(checkpointer.model, network(9))

    assert checkpointer.resume_or_load("")["iter"] == 2
    assert_equal(checkpointer.model, network(1))
    assert any("damaged" in message and "model_0000002" in message for message in log)

    checkpointer.save("model_0000002", iteration=2)
    assert checkpointer.resume_or_load("")["iter"] == 3


def test_resuming_refuses_when_every_checkpoint_is_damaged(tmp_path):
    save_three(tmp_path)
    for name, damage in zip(folders(tmp_path), DAMAGE.values(), strict=False):
        damage(tmp_path / name)
    with pytest.raises(CheckpointError, match="(?s)Every checkpoint.*0000002.*0000001.*0000000"):
        Checkpointer(network(0), tmp_path).resume_or_load("")


@pytest.mark.parametrize("tag", [b"model_0000001", b"\xef\xbb\xbfmodel_0000001\r\n", b"", b"gone", None])
def test_a_complete_checkpoint_counts_whatever_the_tag_says(tmp_path, tag):
    save_three(tmp_path)
    assert (tmp_path / "last_checkpoint").read_bytes() == b"model_0000002"
    (tmp_path / "last_checkpoint").unlink() if tag is None else (tmp_path / "last_checkpoint").write_bytes(
        tag
    )
    assert Checkpointer(network(0), tmp_path).resume_or_load("")["iter"] == 3


def test_tagging_and_deleting_choose_where_to_resume(tmp_path):
    save_three(tmp_path)
    checkpointer = Checkpointer(network(0), tmp_path)
    checkpointer.save("model_best_top1", iteration=7)
    checkpointer.save("aside", tag_last=False, iteration=8)
    assert checkpointer.get_checkpoint_file() == str(tmp_path / "model_0000002")
    checkpointer.tag_last_checkpoint("model_0000000")
    assert checkpointer.resume_or_load("")["iter"] == 1
    checkpointer.delete("model_0000000")
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000002"
    checkpointer.delete("model_0000002")
    checkpointer.delete("model_0000001")
    assert folders(tmp_path) == ["aside", "model_best_top1"] and not checkpointer.has_checkpoint()
    with pytest.raises(CheckpointError, match="There is no checkpoint"):
        checkpointer.tag_last_checkpoint("model_0000001")


def test_with_nothing_to_resume_it_says_so_and_loads_the_named_weights(tmp_path, log):
    Checkpointer(network(0), tmp_path / "other").save("a", iteration=5)
    (tmp_path / "run/plots").mkdir(parents=True)
    (tmp_path / "run/plots/manifest.json").write_text('{"name": "some web page"}')
    checkpointer = Checkpointer(network(1), tmp_path / "run")
    assert checkpointer.resume_or_load("") == {}
    assert "starting afresh from the initial weights" in "\n".join(log)
    assert "iter" not in checkpointer.resume_or_load(tmp_path / "other/a")
    assert_equal(checkpointer.model, network(0))


def test_paths_that_are_no_checkpoint_say_what_they_are(tmp_path):
    save_three(tmp_path / "run")
    for name, message in dict(run="such as .*model_0000002", nowhere="no such folder").items():
        with pytest.raises(CheckpointError, match=message):
            Checkpointer(network(0)).load(tmp_path / name)


@pytest.mark.parametrize("options", [dict(chunk_bytes=0), dict(chunk_bytes="1MB"), dict(allow_missing=[1])])
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Checkpointer(network(0), **options)


def test_saving_needs_a_folder_and_a_plain_name(tmp_path):
    with pytest.raises(CheckpointError, match="no save_dir"):
        Checkpointer(network(0)).save("a")
    with pytest.raises(CheckpointError, match="plain folder name"):
        Checkpointer(network(0), tmp_path).save("../a")
    Checkpointer(network(0), tmp_path / "off", save_to_disk=False).save("a")
    assert list(tmp_path.iterdir()) == []
