"""Setting up a run, and the training loop."""

from libai.engine.default import DefaultTrainer
from libai.engine.startup import default_setup

__all__ = ["DefaultTrainer", "default_setup"]
