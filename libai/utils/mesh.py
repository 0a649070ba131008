"""How ranks and layers are shared out among data, tensor and pipeline parallelism. Plain arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from libai.errors import ConfigError, ModelError


@dataclass(frozen=True)
class Mesh:
    """Ranks count along the tensor axis first, then data, then pipeline."""

    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    sequence_parallel: bool = False
    zero_stage: int = 0
    pipeline_schedule: str = "1f1b"
    schedule_is_configured: bool = False  # if not, a PipelineLayer may choose
    pipeline_chunks: int = 2
    stage_owners: tuple[int, ...] = (0,)  # the pipeline rank of each stage; a rank may hold several
    layer_stages: tuple[int, ...] = ()  # the stage of each layer; empty without a pipeline
    num_nodes: int = 1
    device_type: str = "cpu"

    @property
    def world_size(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def num_gpus_per_node(self) -> int:
        return self.world_size // self.num_nodes

    @property
    def model_parallel_size(self) -> int:
        return self.tensor_parallel_size

    @property
    def num_stages(self) -> int:
        return len(self.stage_owners)

    @property
    def parallel_hierarchy(self) -> tuple[int, int] | None:
        return (self.data_parallel_size, self.tensor_parallel_size) if self.is_data_model_parallel() else None

    def is_data_parallel(self) -> bool:
        return self.data_parallel_size > 1

    def is_tensor_model_parallel(self) -> bool:
        return self.tensor_parallel_size > 1

    def is_pipeline_model_parallel(self) -> bool:
        return self.pipeline_parallel_size > 1

    def is_data_model_parallel(self) -> bool:
        return self.is_data_parallel() and self.is_tensor_model_parallel()

    def get_layer_stage_id(self, layer_idx: int) -> int:
        layers = len(self.layer_stages)
        if not layers:
            return 0
        if not -layers <= layer_idx < layers:
            raise ModelError(
                f"The model has a layer with layer_idx={layer_idx}, but train.dist.pipeline_num_layers is "
                f"{layers}. Set it to the model's number of layers (at least {layer_idx + 1})."
            )
        return self.layer_stages[layer_idx]

    def get_layer_ranks(self, layer_idx: int) -> list:
        return self.stage_ranks(self.get_layer_stage_id(layer_idx))

    def stage_ranks(self, stage: int) -> list:
        """A list of ranks, nested as [data][tensor] when both sizes exceed 1."""
        tensor, size = self.tensor_parallel_size, self.data_parallel_size * self.tensor_parallel_size
        ranks = list(range(self.stage_owners[stage] * size, (self.stage_owners[stage] + 1) * size))
        if self.is_data_model_parallel():
            return [ranks[start : start + tensor] for start in range(0, size, tensor)]
        return ranks


def positive_int(value: Any, key: str, default: int | None = None) -> int:
    """`value` as a count; None stands for `default`."""
    if value is None and default is not None:
        return default
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value % 1:
        raise ConfigError(f"{key} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]


def parallel_sizes(cfg: Mapping[str, Any], world_size: int) -> tuple[int, int, int]:
    """Data, tensor and pipeline sizes. A data size of 1 or None takes the ranks that remain."""
    data, tensor, pipeline = (
        positive_int(cfg.get(f"{axis}_parallel_size"), f"train.dist.{axis}_parallel_size", default=1)
        for axis in ("data", "tensor", "pipeline")
    )
    remaining, misfit = divmod(world_size, tensor * pipeline)
    if not misfit and data in (1, remaining):
        return remaining, tensor, pipeline
    fit_tensor = max(d for d in divisors(world_size) if d <= tensor)
    fit_pipeline = max(d for d in divisors(world_size // fit_tensor) if d <= pipeline)
    raise ConfigError(
        f"train.dist asks for data {data} x tensor {tensor} x pipeline {pipeline} = "
        f"{data * tensor * pipeline} ranks, but the run has {world_size}. Start {data * tensor * pipeline} "
        f"ranks, or use data_parallel_size={world_size // (fit_tensor * fit_pipeline)}, "
        f"tensor_parallel_size={fit_tensor}, pipeline_parallel_size={fit_pipeline}."
    )


def even_stages(layers: int, stages: int, lighten_last: bool) -> tuple[int, ...]:
    """Leftover layers go to later stages. A deep pipeline spares its last stage, which also has the head."""
    counted = layers
    if lighten_last and stages >= 4 and layers >= 8 and layers % stages == 0:
        counted += min(stages - 1, layers // stages)
    each, leftover = divmod(counted, stages)
    ids = [stage for stage in range(stages) for _ in range(each + (stage >= stages - leftover))]
    return tuple(ids[:layers])


def assign_layers(cfg: Mapping[str, Any], owners: Sequence[int]) -> tuple[int, ...]:
    """The stage of each layer, from `pipeline_num_layers` and `custom_pipeline_stage_id`."""
    stages, ranks = len(owners), len(set(owners))
    if stages == 1:
        return ()
    custom, layers = cfg.get("custom_pipeline_stage_id"), cfg.get("pipeline_num_layers")
    if custom is not None and (isinstance(custom, str) or not isinstance(custom, Sequence)):
        raise ConfigError(f"train.dist.custom_pipeline_stage_id must be a list of stages, not {custom!r}.")
    if layers is None and custom is None:
        raise ConfigError("A pipeline needs train.dist.pipeline_num_layers: the model's number of layers.")
    layers = positive_int(layers, "train.dist.pipeline_num_layers", default=len(custom or ()))
    if layers < stages:
        fit = layers // (stages // ranks)
        raise ConfigError(
            f"The pipeline has {stages} stages ({stages // ranks} on each of {ranks} ranks), but the model "
            f"only {layers} layers. Use at least {stages} layers, or "
            f"train.dist.pipeline_parallel_size={max(fit, 1)}."
        )
    even = even_stages(layers, stages, lighten_last=stages == ranks)
    if custom is None:
        return even
    ids = list(custom)
    whole = all(type(stage) is int for stage in ids)
    if not whole or len(ids) != layers or ids != sorted(ids) or set(ids) != set(range(stages)):
        raise ConfigError(
            f"train.dist.custom_pipeline_stage_id is {ids}. It must give a stage to each of the {layers} "
            f"layers, in rising order, and use every stage from 0 to {stages - 1}, like {list(even)}."
        )
    return tuple(ids)
