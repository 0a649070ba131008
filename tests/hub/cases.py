"""Running a model on inputs that carry transformers' names.

The folders in tiny/ were written by transformers 5.27.1, and so were the scores in each expected.safetensors:
python benchmarks/peers/hub_transformers.py tiny tests/hub/tiny
"""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from libai.data import DistTensorData, Instance
from libai.models.contract import evaluation_mode, run_model
from libai.runtime import flow
from libai.utils import distributed as dist

TINY = Path(__file__).with_name("tiny")
NAMES = sorted(path.name for path in TINY.iterdir())
RENAMED = {"token_type_ids": "tokentype_ids", "pixel_values": "images"}


def scores(model, inputs):
    """`prediction_scores`, whole, on every rank."""
    names = dict(RENAMED)
    if "decoder_input_ids" in inputs:
        names |= {"input_ids": "encoder_input_ids", "attention_mask": "encoder_attn_mask"}
    place = dict(placement=dist.get_layer_placement(0), sbp=dist.get_broadcast_sbp())
    fields = {names.get(name, name): flow.tensor(value).to_global(**place) for name, value in inputs.items()}
    with evaluation_mode(model):
        return dist.tton(run_model(model, fields)["prediction_scores"])


def difference(first, second, inputs):
    """The largest, leaving out the scores at padded positions, which mean nothing."""
    errors = np.abs(first - second)
    by_token = errors.ndim == 3 and "decoder_input_ids" not in inputs
    return float((errors[inputs["attention_mask"] == 1] if by_token else errors).max())


def expected(name):
    inputs = safetensors.numpy.load_file(TINY / name / "expected.safetensors")
    return inputs, inputs.pop("scores")


def error(model, name):
    inputs, theirs = expected(name)
    return difference(scores(model, inputs), theirs, inputs)


def tensors(folder):
    return safetensors.numpy.load_file(Path(folder, "model.safetensors"))


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def edited(name, folder, weights=lambda stored: stored, **config):
    """A copy of a tiny model, with other weights or other keys in its config."""
    shutil.copytree(TINY / name, folder, dirs_exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config_of(folder) | config))
    safetensors.numpy.save_file(weights(tensors(folder)), Path(folder, "model.safetensors"))
    return folder


class Rows(flow.utils.data.Dataset):
    """The tiny classifier's two rows, labelled with its own first and last choice."""

    label_names = ("low", "mid", "high")

    def __init__(self):
        self.inputs, theirs = expected("bert-classifier")
        self.labels = theirs[0].argmax(), theirs[1].argmin()

    def __len__(self):
        return 2

    def __getitem__(self, row):
        fields = {RENAMED.get(k, k): DistTensorData(flow.tensor(x[row])) for k, x in self.inputs.items()}
        return Instance(**fields, labels=DistTensorData(flow.tensor(self.labels[row]), placement_idx=-1))
