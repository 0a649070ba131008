"""Small models whose values are known as NumPy arrays, and ways to hurt their checkpoints."""

import json
from pathlib import Path

import numpy as np
import xxhash

from libai.runtime import flow, nn


def network(seed, head=3):
    flow.manual_seed(seed)
    model = nn.Sequential()
    model.add_module("body", nn.Linear(5, 4))
    model.add_module("head", nn.Linear(4, head))
    return model


def weights(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def assert_equal(found, expected):
    np.testing.assert_equal(weights(found), expected if isinstance(expected, dict) else weights(expected))


def update(model, optimizer, step):
    inputs = flow.tensor(np.random.default_rng(step).normal(size=(6, 5)), dtype=flow.float32)
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def data_files(checkpoint):
    return sorted(Path(checkpoint).glob("*.safetensors"))


def folders(root):
    return sorted(path.name for path in Path(root).iterdir() if path.is_dir())


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-5])


def edit_manifest(checkpoint, edit):
    """Change a manifest and give it a right checksum, as docs/checkpoints.md defines it."""
    path = Path(checkpoint) / "manifest.json"
    raw = json.loads(path.read_text())
    del raw["xxh3"]
    edit(raw)
    raw["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps(raw, separators=(",", ":")).encode())
    path.write_text(json.dumps(raw))
