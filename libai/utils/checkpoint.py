"""The original's import path for `libai.checkpoint`."""

from libai.checkpoint import (
    Checkpointer,
    PeriodicCheckpointer,
    get_missing_parameters_message,
    get_unexpected_parameters_message,
)

__all__ = [
    "Checkpointer",
    "PeriodicCheckpointer",
    "get_missing_parameters_message",
    "get_unexpected_parameters_message",
]
