"""On 2 ranks: five saves to a URL, in every form, of which the last four are kept."""

import json
import sys

import numpy as np

from libai.checkpoint import Checkpointer, PeriodicCheckpointer
from libai.parallel import shards
from libai.runtime import flow, nn

url, options = sys.argv[1], json.loads(sys.argv[2])
placement = flow.placement("cpu", [0, 1])
for iteration, (consolidated, background) in enumerate([(0, 0), (1, 1), (0, 1), (1, 0), (0, 0)]):
    values = np.arange(48, dtype=np.float32).reshape(6, 8) + iteration
    local = flow.tensor(np.split(values, 2, axis=1)[flow.env.get_rank()].copy())
    model = nn.Module()
    model.weight = nn.Parameter(shards.from_local(local, values.shape, placement, [flow.sbp.split(1)]))
    settings = dict(consolidated=consolidated, background=background, chunk_bytes=64, storage_options=options)
    checkpointer = Checkpointer(model, url, **settings)
    PeriodicCheckpointer(checkpointer, 1, max_to_keep=4).step(iteration)
    checkpointer.wait()
