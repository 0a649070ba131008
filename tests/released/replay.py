"""A rank's script: run several command lines of `libai train` in turn, so that they share one start-up."""

import json
import sys
import traceback

from libai.config import default_argument_parser
from libai.engine.main import main

for arguments in json.loads(sys.argv[1]):
    try:
        main(default_argument_parser().parse_args(arguments))
    except Exception:  # That run's own test fails, and the other runs still take place.
        traceback.print_exc()
