"""Train or evaluate from a config: bash train.sh tools/train_net.py CONFIG N [flags] [key=value ...]

To change how training works, copy this file and call main(trainer_class=...) with a DefaultTrainer subclass.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from libai.engine.main import main

if __name__ == "__main__":
    main()
