"""On two ranks: every tiny model gives transformers' scores and exports to its own tensors, on each layout."""

import sys
from pathlib import Path

import numpy as np
import pytest

from libai.errors import HubError
from libai.hub import load_pretrained, register_architecture, save_pretrained
from libai.runtime import flow
from libai.utils import distributed as dist
from tests.hub.cases import NAMES, TINY, difference, error, expected, scores, tensors
from tests.hub.own_architectures import OLMO2, QWEN3

LAYOUTS = {
    "tensor": (dict(tensor_parallel_size=2), 0, NAMES),
    "pipeline": (dict(pipeline_parallel_size=2, pipeline_num_layers=2), 0, ["gpt2", "bert", "llama", "vit"]),
    "zero": ({}, 3, ["gpt2", "bert", "t5-gated"]),
}
out, grown = Path(sys.argv[1]), []
for layout, (sizes, zero_stage, names) in LAYOUTS.items():
    dist.setup_dist_util(dict(sizes), zero_stage=zero_stage)
    for name in names:
        model = load_pretrained(TINY / name)
        assert (found := error(model, name)) < 1e-5, (layout, name, found)
        save_pretrained(model, out / layout / name)
        np.testing.assert_equal(
            tensors(out / layout / name), tensors(TINY / name), err_msg=f"{layout} {name}"
        )

    for own in map(register_architecture, (QWEN3, OLMO2)):
        inputs, theirs = expected(f"../own/{own.model_type}")
        found = scores(load_pretrained(TINY.with_name("own") / own.model_type), inputs)
        assert difference(found, theirs, inputs) < 1e-5, (layout, own.model_type)

    # A new head, and added tokens that fall to more than one rank, are the same on every layout.
    flow.manual_seed(3)
    model = load_pretrained(TINY / "bert", num_labels=5, vocab_size=80)
    grown.append({name: dist.tton(tensor) for name, tensor in model.state_dict().items()})
    np.testing.assert_equal(grown[-1], grown[0])

model.bert.encoders[1].self_attention.scale = 3.0
with pytest.raises(HubError, match="would load another model"):
    save_pretrained(model, out / "changed")
assert not (out / "changed").exists()
with pytest.raises(HubError, match="not an empty folder"):  # on both ranks, and neither hangs
    save_pretrained(model, out)
