"""Optimizers and their parameter groups."""

from libai.optim.build import build_optimizer, get_default_optimizer_params

__all__ = ["build_optimizer", "get_default_optimizer_params"]
