"""Pipeline schedules as data. Only the layers, which are imported on first use, need OneFlow."""

from libai.pipeline.actions import Action, Costs, Schedule
from libai.pipeline.check import check_schedule
from libai.pipeline.order import merged_order
from libai.pipeline.render import write_chrome_trace
from libai.pipeline.schedules import build_schedule, register_schedule, schedule_names, stage_owners
from libai.pipeline.simulator import Simulation, simulate
from libai.utils.lazy_names import lazy_names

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
    "LayerDesc",
    "PipelineLayer",
    "SplitBWLinear",
    "WeightGradStore",
]
__getattr__ = lazy_names(
    __name__,
    {"libai.pipeline.sequential": "LayerDesc PipelineLayer", "libai.layers": "SplitBWLinear WeightGradStore"},
)
