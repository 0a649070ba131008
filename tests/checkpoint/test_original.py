"""Checkpoints of the original LiBai. OneFlow's own `flow.save` writes each one here."""

import os
import pickle

import numpy as np
import oneflow as flow
import pytest
from oneflow import nn

from libai.checkpoint import Checkpointer, original
from libai.errors import CheckpointError

DTYPES = ["float32", "float16", "float64", "int8", "uint8", "int32", "int64", "bool"]


def network(seed):
    random = np.random.default_rng(seed)
    model = nn.Sequential(nn.Linear(5, 3), nn.Linear(5, 3))
    model[0].weight = model[1].weight = nn.Parameter(flow.tensor(random.random((3, 5), np.float32)))
    for dtype in DTYPES:
        model.register_buffer(f"of_{dtype}", flow.tensor(random.integers(0, 3, (4, 2, 3)).astype(dtype)))
    model.register_buffer("scalar", flow.tensor(float(seed)))
    return model


def values(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


@pytest.fixture
def saved(tmp_path):
    """A run's folder with one checkpoint, as the original leaves it, and the weights in it."""
    (tmp_path / "model_final").mkdir()
    (tmp_path / "last_checkpoint").write_text("model_final")
    flow.save((model := network(1)).state_dict(), str(tmp_path / "model_final/model"))
    flow.save({"last_step": 3}, str(tmp_path / "model_final/lr_scheduler"))
    return values(model)


@pytest.mark.parametrize("path", ["model_final", "model_final/model/"])
def test_every_dtype_loads(path, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(original, "_CHUNK_BYTES", 16)
    assert Checkpointer(model := network(2)).resume_or_load(f"{tmp_path}/{path}", resume=False) == {}
    np.testing.assert_equal(values(model), saved)


def test_a_new_head_needs_allow_missing(saved, tmp_path):
    (model := network(2)).add_module("head", nn.Linear(3, 2))
    with pytest.raises(CheckpointError, match="head.weight: not in the checkpoint"):
        Checkpointer(model).load(tmp_path / "model_final")
    Checkpointer(model, allow_missing=["head.*"]).load(tmp_path / "model_final")
    np.testing.assert_equal(values(model)["0.weight"], saved["0.weight"])


def test_what_is_not_its_weights_is_refused(saved, tmp_path):
    with pytest.raises(CheckpointError, match="original LiBai, which cannot be resumed.*train.load_weight"):
        Checkpointer(network(2), tmp_path).resume_or_load(resume=True)
    with pytest.raises(CheckpointError, match="its entry 'last_step' is not a tensor"):
        Checkpointer(network(2)).load(tmp_path / "model_final/lr_scheduler")


def test_other_names_in_the_pickle_are_refused_and_never_called(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for value, name in (MakesFolder(), "posix.mkdir"), (np.ones(2), "numpy.core.multiarray._reconstruct"):
        flow.save({**network(1).state_dict(), "extra": value}, str(tmp_path / "model"))
        with pytest.raises(CheckpointError, match=f"pickled_data names {name}"):
            Checkpointer(network(2)).load(tmp_path)
    assert not (tmp_path / "made").exists()


def test_files_outside_the_folder_and_damaged_ones_are_refused(saved, tmp_path):
    folder = tmp_path / "model_final/model"
    tensor = next(path for path in folder.iterdir() if path.is_dir())
    model = network(2)
    before = values(model)

    def refused(file, content, message):
        good = file.read_bytes()
        file.write_bytes(content(good))
        with pytest.raises(CheckpointError, match=message):
            Checkpointer(model).load(folder)
        file.write_bytes(good)

    def pointing_at(path):
        # The pickle's frame gives its length, so it is left out when a string in it changes.
        old, new = (pickle.SHORT_BINUNICODE + bytes([len(x)]) + x.encode() for x in (tensor.name, path))
        return lambda good: good[:2] + good[11:].replace(old, new)

    for path in "..", f"../model/{tensor.name}", str(tensor), "":
        refused(folder / "pickled_data", pointing_at(path), "not a folder inside the checkpoint")
    refused(folder / "pickled_data", pointing_at("absent"), "absent/meta is missing")
    refused(folder / "pickled_data", lambda good: good[:-9], "is not a whole pickle")
    refused(tensor / "out", lambda good: good[:-1], r"out has \d+ bytes")
    refused(tensor / "meta", lambda good: b"shape { dim: -1 }", "does not give a tensor's shape")
    refused(tensor / "meta", lambda good: b"shape { } data_type: kChar", "data_type kChar")
    (tensor / "out").symlink_to((tensor / "out").rename(tmp_path / "private"))
    with pytest.raises(CheckpointError, match="outside the checkpoint"):
        Checkpointer(model).load(folder)
    np.testing.assert_equal(values(model), before)
