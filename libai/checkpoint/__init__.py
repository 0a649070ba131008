"""Saving and loading training state: checksummed safetensors shards and a manifest, on any layout."""

from libai.checkpoint.checkpointer import Checkpointer
from libai.checkpoint.periodic import PeriodicCheckpointer
from libai.checkpoint.weights import get_missing_parameters_message, get_unexpected_parameters_message

__all__ = [
    "Checkpointer",
    "PeriodicCheckpointer",
    "get_missing_parameters_message",
    "get_unexpected_parameters_message",
]
