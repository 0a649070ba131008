"""The one place that imports OneFlow. Every other module takes `flow` and `nn` from here."""

import oneflow as flow
from oneflow import nn

__all__ = ["flow", "nn"]
