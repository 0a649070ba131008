"""On 4 ranks: what any layout saves, in any form, every other layout loads."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open

from libai.checkpoint import Checkpointer
from libai.parallel import shards
from libai.runtime import flow, nn
from tests.checkpoint.states import Holder, data_files

ROOT = Path(sys.argv[1])
B, S0, S1 = flow.sbp.broadcast, flow.sbp.split(0), flow.sbp.split(1)
# ranks, the weights' SBP, the moments' SBP
LAYOUTS = dict(
    replicas=([0, 1, 2, 3], [B], [S0]),
    rows=([0, 1, 2, 3], [S0], [S0]),
    mesh=([[0, 1], [2, 3]], [B, S1], [S0, S1]),
    twice=([[0, 1], [2, 3]], [S0, S0], [S0, S0]),
    later_stage=([2, 3], [S1], [S1]),
)
# Small whole numbers, which bfloat16 holds exactly.
SHAPES = dict(table=((13, 7), flow.float32), cube=((5, 6, 9), flow.bfloat16), few=((4, 5), flow.float16))


def truth(name, offset=0):
    shape = SHAPES[name][0]
    return (np.arange(np.prod(shape)).reshape(shape) % 199 + offset).astype(np.float32)


def place(values, dtype, ranks, sbp):
    tensor = flow.empty(values.shape, dtype=dtype, placement=flow.placement("cpu", ranks), sbp=sbp)
    box = shards.local_slices(tensor)
    if box is not None and values[box].size:
        tensor.to_local().copy_(flow.tensor(values[box].copy()).to(dtype))
    return tensor


def build(layout, scale):
    ranks, sbp, slot_sbp = LAYOUTS[layout]
    model = nn.Module()
    for name, (_, dtype) in SHAPES.items():
        setattr(model, name, nn.Parameter(place(scale * truth(name), dtype, ranks, sbp)))
    model.tied = model.table
    optimizer = flow.optim.AdamW([model.table])
    optimizer._state[model.table]["exp_avg"] = place(scale * truth("table", 1), flow.float32, ranks, slot_sbp)
    if scale:
        optimizer._state[model.table]["exp_avg_sq"] = place(truth("table", 2), flow.float32, ranks, slot_sbp)
    return model, optimizer, Holder({"average": place(scale * truth("table", 3), flow.float32, ranks, sbp)})


def check(tensor, values):
    box = shards.local_slices(tensor)
    if box is not None and values[box].size:
        np.testing.assert_array_equal(shards.read_local(tensor), values[box])


def check_files(folder, consolidated):
    """The safetensors library opens every file, and no value is stored twice."""
    stored = 0
    for path in data_files(folder):
        with safe_open(path, "np") as file:
            stored += sum(int(np.prod(file.get_slice(key).get_shape())) for key in file.keys())  # noqa: SIM118
            if consolidated:
                np.testing.assert_array_equal(file.get_tensor("model/table"), truth("table"))
    assert stored == sum(truth(name).size for name in SHAPES) + 3 * truth("table").size
    assert {path.name for path in folder.iterdir() if path.name != "manifest.json"} == set(
        json.loads((folder / "manifest.json").read_text())["files"]
    )


FORMS = itertools.cycle([(False, False), (True, False), (False, True), (True, True)])
CASES = [(layout, *next(FORMS), chunk) for chunk in (20, 100, 1 << 20, 256) for layout in LAYOUTS]
for index, (source, consolidated, background, chunk_bytes) in enumerate(CASES):
    model, optimizer, holder = build(source, 1)
    options = dict(consolidated=consolidated, background=background, chunk_bytes=chunk_bytes)
    saver = Checkpointer(model, ROOT, optimizer=optimizer, holder=holder, **options)
    saver.save(f"case{index}", iteration=index)
    saver.wait()
    check_files(ROOT / f"case{index}", consolidated)
    for target in LAYOUTS if index < len(LAYOUTS) else [list(LAYOUTS)[index // len(LAYOUTS)]]:
        model, optimizer, holder = build(target, 0)
        slots = optimizer._state[model.table]
        shared = slots["exp_avg"]
        extra = Checkpointer(model, ROOT, optimizer=optimizer, holder=holder).resume_or_load("")
        assert extra == {"iteration": index, "iter": index + 1}
        for name in SHAPES:
            check(getattr(model, name), truth(name))
        assert model.tied is model.table and slots["exp_avg"] is shared
        assert slots["exp_avg_sq"].sbp == holder.state["average"].sbp == model.table.sbp
        check(shared, truth("table", 1))
        check(slots["exp_avg_sq"], truth("table", 2))
        check(holder.state["average"], truth("table", 3))
print("all layouts agree")
