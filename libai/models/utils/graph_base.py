"""The original LiBai's path to `GraphBase`."""

from libai.engine.executors.graph_base import GraphBase

__all__ = ["GraphBase"]
