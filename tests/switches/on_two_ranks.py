"""A rank's script: train each case, and write down what this rank saw and held."""

import json
import sys
import threading
from pathlib import Path

from libai.runtime import flow
from tests.switches.watching import share_held, watch

root, cases = Path(sys.argv[1]), json.loads(sys.argv[2])
writers = set()


def note_writer(event, arguments):
    if event == "open" and ".safetensors" in str(arguments[0]):
        writers.add("main" if threading.current_thread() is threading.main_thread() else "background")


def matrices_in(value):
    if isinstance(value, dict):
        return [x for inner in value.values() for x in matrices_in(inner)]
    return [value] if isinstance(value, flow.Tensor) and value.ndim == 2 else []


sys.addaudithook(note_writer)
for name, options in cases.items():
    writers.clear()
    trainer, events = watch(root / name, *options)
    blocks = trainer.model.GPT_model.transformer.layers
    seen = dict(
        events=events,
        weight_shares=[share_held(matrices_in(dict(block.named_parameters()))) for block in blocks],
        state_share=share_held(matrices_in(trainer.optimizer.state_dict()["state"])),
        writers=sorted(writers),
    )
    (root / name / f"seen{flow.env.get_rank()}.json").write_text(json.dumps(seen))
