"""One rank of hub_agreement.py: load each case, score it, save a checkpoint, and export that."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from libai.checkpoint import Checkpointer
from libai.config import LazyCall, LazyConfig
from libai.config.nodes import as_config
from libai.hub import load_pretrained, save_pretrained
from libai.hub.runs import open_run
from libai.utils import distributed as dist
from tests.hub.cases import scores

folder, size = Path(sys.argv[1]), dist.get_world_size()
dist.setup_dist_util(dict(tensor_parallel_size=size))
for case, source in json.loads((folder / "cases.json").read_text()).items():
    inputs = safetensors.numpy.load_file(folder / case / "inputs.safetensors")
    model, run = load_pretrained(source), folder / case / "run"
    found = scores(model, inputs)
    Checkpointer(model, run).save("model_final")
    if size == 1:
        wide = {name: x.astype(np.float64) if x.dtype == np.float32 else x for name, x in inputs.items()}
        np.save(folder / case / "ours-float64.npy", scores(model.double(), wide))
    del model
    if dist.is_main_process():
        np.save(folder / case / f"ours-{size}.npy", found)
        cfg = as_config(dict(model=LazyCall(load_pretrained)(name_or_folder=source)))
        LazyConfig.save(cfg, run / "config.yaml")
    dist.synchronize()
    save_pretrained(open_run(run).model, folder / case / f"export-{size}")
    if dist.is_main_process():
        shutil.rmtree(run)
