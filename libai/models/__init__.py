"""Models, and what turns any model into one that the trainer can run."""

from libai.models.build import build_graph, build_model
from libai.models.gpt_model import GPTForPreTraining, GPTModel

__all__ = ["GPTForPreTraining", "GPTModel", "build_graph", "build_model"]
