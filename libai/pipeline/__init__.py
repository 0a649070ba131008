"""Pipeline schedules as data. Only the layers, which are imported on first use, need OneFlow."""

from importlib import import_module
from typing import Any

from libai.pipeline.actions import Action, Costs, Schedule
from libai.pipeline.check import check_schedule
from libai.pipeline.order import merged_order
from libai.pipeline.render import write_chrome_trace
from libai.pipeline.schedules import build_schedule, register_schedule, schedule_names, stage_owners
from libai.pipeline.simulator import Simulation, simulate

_LAZY = {
    "LayerDesc": "libai.pipeline.sequential",
    "PipelineLayer": "libai.pipeline.sequential",
    "SplitBWLinear": "libai.layers",
    "WeightGradStore": "libai.layers",
}

__all__ = [
    "Action",
    "Costs",
    "Schedule",
    "Simulation",
    "build_schedule",
    "check_schedule",
    "merged_order",
    "register_schedule",
    "schedule_names",
    "simulate",
    "stage_owners",
    "write_chrome_trace",
    *_LAZY,
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
