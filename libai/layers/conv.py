"""The original's import path for `Conv1D`, which is a linear layer."""

from libai.layers.linear import Conv1D

__all__ = ["Conv1D"]
