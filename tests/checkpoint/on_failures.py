"""On 2 ranks: a fault that only one rank meets gives both the same error, and they can go on."""

import contextlib
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from libai.checkpoint import Checkpointer
from libai.errors import CheckpointError
from libai.parallel import shards
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from tests.checkpoint.states import Holder, data_files, flip_last_byte, folders

ROOT, RANK = Path(sys.argv[1]), dist.get_rank()


def filled(value):
    model = nn.Module()
    where = dict(placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
    model.weight = nn.Parameter(flow.full((64, 64), value, dtype=flow.float32, **where))
    return model


def holds(model, value):
    return np.all(shards.read_local(model.weight) == value)


@contextlib.contextmanager
def same_error(match):
    with pytest.raises(CheckpointError, match=match) as caught:
        yield
    assert len(set(dist.all_gather_py_object(str(caught.value)))) == 1


@contextlib.contextmanager
def no_room_on(rank):
    """The kernel refuses this rank's writes beyond 4 KiB, as it would on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == RANK:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


Checkpointer(filled(1.0), ROOT).save("good", iteration=1)

for rank, options in [
    (1, {}),
    (0, {}),
    (0, dict(consolidated=True)),
    (1, dict(background=True)),
    (0, dict(background=True, consolidated=True)),
]:
    saver = Checkpointer(filled(2.0), ROOT, chunk_bytes=1024, **options)
    for name in "new", "good":
        with no_room_on(rank), same_error(f"Cannot write {ROOT}/{name}/.*safetensors: File too large"):
            saver.save(name, iteration=2)
            saver.wait()
    model = filled(0.0)
    assert Checkpointer(model, ROOT).resume_or_load("")["iteration"] == 1 and holds(model, 1.0)

saver = Checkpointer(filled(2.0), ROOT, background=True)
with no_room_on(1), same_error("File too large"):
    saver.save("new")
    with pytest.raises(CheckpointError, match="rank00001") if RANK else contextlib.nullcontext():
        while RANK:
            saver.poll()
            time.sleep(0.01)
    saver.wait()

with same_error("holder/bad is a range"):
    Checkpointer(filled(2.0), ROOT, holder=Holder({"bad": range(1) if RANK else 1})).save("new")

# As scripts written for one process do it; the next save also clears away the failed ones.
Checkpointer(filled(3.0), ROOT, save_to_disk=RANK == 0).save("newest", iteration=3)
assert folders(ROOT) == ["good", "newest"]

if RANK == 0:
    flip_last_byte(data_files(ROOT / "newest")[1])
dist.synchronize()
model = filled(0.0)
with same_error("rank00001-.* fails its checksum in model/weight"):
    Checkpointer(model).load(ROOT / "newest")
assert holds(model, 0.0)
assert Checkpointer(model, ROOT).resume_or_load("")["iteration"] == 1 and holds(model, 1.0)

with same_error("needs a folder that all ranks share"):
    Checkpointer(model, ROOT / f"host{RANK}").save("apart")
print("both ranks agree")
