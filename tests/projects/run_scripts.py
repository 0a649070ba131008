"""A rank's script: run each command line of a JSON file in turn, so that many share one start-up."""

import json
import runpy
import sys
from pathlib import Path

for command in json.loads(Path(sys.argv[1]).read_text()):
    sys.argv = command
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
