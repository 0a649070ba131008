"""Runs several of the manual's training commands in one launch, since starting ranks costs more than they do."""

import json
import runpy
import sys
from pathlib import Path

from libai.utils import distributed as dist

for text, script, args in json.loads(sys.argv[1]):
    print(f"running: {text}", flush=True)
    sys.argv = [script, *args]
    runpy.run_path(script, run_name="__main__")
    dist.synchronize()
    if dist.is_main_process():
        with Path("finished.txt").open("a") as file:
            print(text, file=file)
