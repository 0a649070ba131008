"""A model's forward pass, or forward and backward passes of a whole update, as a static graph."""

import atexit
import contextlib
import functools
import gc
import logging
from collections.abc import Mapping
from typing import Any

from libai import parallel
from libai.errors import ConfigError, DataError, ModelError
from libai.kernels.precision import mixed_precision
from libai.layers import Linear
from libai.layers.adopt import users_parts
from libai.layers.micro_batch import MicroBatch, count_rows, numbers_on, scored_per_micro_batch
from libai.layers.module_tensors import running_statistics
from libai.models.contract import Outputs, as_outputs, check_fields, evaluation_mode, raise_faults, total_loss
from libai.models.utils.graph_parts import (
    Gradients,
    GraphModule,
    StageMark,
    gather_weights,
    keep_storage,
    mark_recomputed,
    store_gradient,
    whole_weights,
)
from libai.optim.update import apply_gradients, trainable_parameters
from libai.parallel import shards
from libai.runtime import flow, nn, private

logger = logging.getLogger(__name__)
_kept_until_exit: list[nn.Graph] = []


@atexit.register  # after OneFlow's handler, so it runs first
def _close_graphs() -> None:
    """Closing a graph is collective. Python's own order differs, and hangs, once ranks import different modules."""
    if _kept_until_exit:
        shards.wait_for_ops()
    for graph in _kept_until_exit:
        graph._c_nn_graph = None


def _warn_of_hooks(model: nn.Module) -> None:
    if hooked := [
        name or type(model).__name__
        for name, part in model.named_modules()
        if private.has_forward_hooks(part)
    ]:
        logger.warning(
            "A graph does not run forward hooks, so those on %.300s have no effect. Set graph.enabled=False.",
            ", ".join(hooked),
        )


class GraphBase(nn.Graph):
    """Called with a batch's fields, returns the model's outputs.

    A training graph takes all `grad_acc_steps` micro-batches at once, joined on each rank along axis 0,
    returns one value for each, and updates the model. It reads the rate from the optimizer at every
    call, and steps `lr_scheduler` between calls if nobody else has. Each new input shape is compiled again.
    """

    max_shapes = 8
    _shared_gradients: Gradients | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "GraphBase":
        graph = super().__new__(cls)
        graph.__dict__["_arguments"] = args, kwargs  # to make a twin for another shape
        return graph

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        fp16: bool = False,
        activation_checkpoint: bool = False,
        grad_acc_steps: int = 1,
        zero_optim: bool = False,
        zero_stage: int = 0,
        is_train: bool = True,
        auto_parallel_conf: Any = None,
        global_mode: Any = None,
        device: str = "cuda",
    ) -> None:
        super().__init__()
        for key, section in ("auto_parallel", auto_parallel_conf), ("global_mode", global_mode):
            if section is not None and section.get("enabled"):
                raise ConfigError(f"graph.{key} is not available yet. Set graph.{key}.enabled=False.")
        mesh = parallel.get_mesh()
        if zero_optim and mesh.is_data_parallel() and mesh.zero_stage != zero_stage:
            raise ConfigError(
                f"ZeRO is part of the layout: call setup_dist_util(cfg, zero_stage={zero_stage}) first."
            )
        self.model, self.is_train = model, is_train
        self.grad_acc_steps = grad_acc_steps if is_train else 1
        # What dropout masks are made from. The trainer sets both before each call.
        self.seed, self.first_sample = 0, 0
        self.grad_norm = 0.0
        self._scheduler, self._scheduled_step = lr_scheduler, None
        self._graphs: dict[tuple, GraphBase] = {}
        whole = whole_weights(model)
        for state in self.model.parameters():
            state._oneflow_internal_origin__ = whole.get(state.to(flow.Tensor), state.to(flow.Tensor))
        self._amp_on_cpu = is_train and fp16 and mesh.device_type == "cpu"
        if is_train and fp16 and mesh.device_type == "cuda":
            self.config.enable_amp(True, dtype=flow.bfloat16)  # float16 would need a loss scale
        # A user's code may add a whole tensor to a split product, as LoRA does. With that addition fused into it,
        # the matmul would gather its weight from the tensor ranks, and OneFlow would abort.
        self.config.allow_fuse_add_to_output(mesh.tensor_parallel_size == 1 or not users_parts(model))
        if is_train:
            self._prepare_training(model, optimizer, activation_checkpoint)

    def _prepare_training(self, model: nn.Module, optimizer: Any, activation_checkpoint: bool) -> None:
        if optimizer is None:
            raise ConfigError("A training graph needs an optimizer.")
        self.__dict__["optimizer"] = optimizer  # nn.Graph refuses it as an attribute
        shared, parameters = self._shared_gradients, trainable_parameters(optimizer)
        self.gradients = shared if shared and set(shared.owners) >= set(parameters) else Gradients(parameters)
        self.config._train(True)
        self.config.set_gradient_accumulation_steps(self.grad_acc_steps)
        if activation_checkpoint:
            mark_recomputed(model, self.model)
        if (ranks := parallel.get_pipeline_parallel_size()) > 1:
            self.stage_marks = nn.ModuleList([StageMark() for _ in range(ranks)])
            for stage, mark in enumerate(self.stage_marks):
                mark.to(GraphModule).set_stage(stage)
            if hasattr(type(model), "set_pipeline_stage_id"):
                type(model).set_pipeline_stage_id(self.model)

    def build(self, **fields: flow.Tensor) -> Any:
        outputs = self.model(**fields)
        if self.is_train:
            total_loss(as_outputs(outputs, MicroBatch(fields))).backward()
        return outputs

    def __call__(self, **fields: flow.Tensor) -> Outputs:
        graph = self._graph_for(fields)
        scored = scored_per_micro_batch([fields], self.grad_acc_steps) if self.is_train else {}
        gather_weights(self.model.to(nn.Module))
        if self.is_train:
            self._follow_schedule()
            graph.gradients.to(nn.Module).clear()
        with mixed_precision(self._amp_on_cpu, "cpu"):
            outputs, faults = graph._run(fields, self.seed, self.first_sample, scored)
        raise_faults(faults, [fields])
        if self.is_train:
            self.first_sample += count_rows(fields)
            for parameter, buffer in graph._filled:
                parameter.grad = buffer
            self.grad_norm = apply_gradients(self.optimizer)
        return outputs

    def _follow_schedule(self) -> None:
        scheduler = self._scheduler
        if scheduler is not None and not isinstance(scheduler, flow.optim.lr_scheduler.ReduceLROnPlateau):
            if scheduler.last_step == self._scheduled_step:
                scheduler.step()
            self._scheduled_step = scheduler.last_step

    def _graph_for(self, fields: Mapping[str, Any]) -> "GraphBase":
        for name, value in fields.items():
            if not isinstance(value, flow.Tensor):
                raise DataError(
                    f"The batch's field {name!r} is a {type(value).__name__}, but a graph takes only tensors. "
                    "Wrap it in DistTensorData, or set graph.enabled=False."
                )
        seen = {name: tuple(x.shape) for name, x in fields.items()}
        # Freezing or thawing a parameter changes the backward pass.
        trained = [id(p) for p in trainable_parameters(self.optimizer)] if self.is_train else []
        shapes = (*seen.items(), *(x.dtype for x in fields.values()), *trained)
        if shapes in self._graphs:
            return self._graphs[shapes]
        check_fields(self.model.to(nn.Module), list(fields))
        if len(self._graphs) >= self.max_shapes:
            raise DataError(
                f"The batches have come in more than graph.max_shapes={self.max_shapes} shapes (now {seen}), and "
                "a graph is compiled for each. Pad to a few fixed lengths, or set graph.enabled=False."
            )
        logger.info("Compiling the %s graph for %s", "training" if self.is_train else "evaluation", seen)
        _warn_of_hooks(self.model.to(nn.Module))
        graph = self
        # A parameter that was thawed after this graph was built has no buffer for its gradient here.
        if self._graphs or (self.is_train and not {*trained} <= {id(p) for p in self.gradients.owners}):
            args, kwargs = self._arguments
            graph = type(self).__new__(type(self))
            graph.__dict__["_shared_gradients"] = self.gradients.to(nn.Module) if self.is_train else None
            type(self).__init__(graph, *args, **kwargs)
        self._graphs[shapes] = graph
        return graph

    def _run(
        self, fields: Mapping[str, flow.Tensor], seed: int, first_sample: int, scored: Mapping[str, float]
    ) -> tuple[Outputs, list[tuple[str, flow.Tensor]]]:
        steps, stages = (
            self.grad_acc_steps,
            range(parallel.get_pipeline_parallel_size() if self.is_train else 0),
        )
        starts = [first_sample + step * count_rows(fields) // steps for step in range(steps)]
        positions = [numbers_on(parallel.get_stage_placement(stage), starts, flow.int64) for stage in stages]
        counts = [
            numbers_on(parallel.get_layer_placement(-1), [n] * steps, flow.float32) for n in scored.values()
        ]
        if not self.is_compiled:
            # Lists go in and out, because OneFlow makes op names of a dict's keys.
            self.__dict__["build"] = functools.partial(self._trace, list(fields), list(scored), seed)
        values, weights, faults, _ = super().__call__(list(fields.values()), positions, counts)
        names, weighted, messages = self._names
        outputs = Outputs(dict(zip(names, values, strict=True)), dict(zip(weighted, weights, strict=True)))
        return outputs, list(zip(messages, faults, strict=True))

    def _compile(self, *args: Any, **kwargs: Any) -> Any:
        # OneFlow aborts if a graph is destroyed while another is traced, or while other ranks still use it.
        if parallel.get_world_size() > 1:
            _kept_until_exit.append(self)
        collecting = gc.isenabled()
        gc.disable()
        try:
            return super()._compile(*args, **kwargs)
        finally:
            if collecting:
                gc.enable()

    def _Graph__print(self, s_level: int = 2, *args: Any, **kwargs: Any) -> None:
        if s_level < 2:  # level 2 only says, on every rank, that an exception is on its way
            nn.Graph._Graph__print(self, s_level, *args, **kwargs)

    def _trace(
        self, names: list, kinds: list, seed: int, tensors: list, positions: list, counts: list
    ) -> tuple:
        marks = (
            [mark(x) for mark, x in zip(self.stage_marks, positions, strict=True)] if positions[1:] else []
        )
        micro = MicroBatch(
            dict(zip(names, tensors, strict=True)),
            seed,
            {x.placement: x for x in positions}.__getitem__ if positions else None,
            dict(zip(kinds, counts, strict=True)),
            self.grad_acc_steps,
            original_of=self._original_of,
        )
        model = self.model.to(nn.Module)
        for parameter, whole in whole_weights(model).items():
            whole.requires_grad = parameter.requires_grad
        keep_storage(model)
        with micro.activate(), contextlib.nullcontext() if self.is_train else evaluation_mode(model):
            outputs = as_outputs(type(self).build(self, **micro.fields), micro)
        if self.is_train:
            self._store_gradients()
        for key, value in outputs.items():
            if not isinstance(value, flow.Tensor | None):
                raise ModelError(
                    f"The model's output {key!r} is a {type(value).__name__}, but a graph returns only tensors. "
                    "Return a tensor, or set graph.enabled=False."
                )
        self._names = list(outputs), list(outputs.weights), [message for message, _ in micro.faults]
        return list(outputs.values()), list(outputs.weights.values()), [n for _, n in micro.faults], marks

    def _original_of(self, x: flow.Tensor) -> flow.Tensor:
        """A module with a stage or recomputation mark is given copies of its inputs."""
        copies = {copy: original for original, copy in self._unique_identity_op_dict.items()}
        copies.update(
            (copy, original)
            for copy, original in self._unique_global_op_dict.values()
            if copy is not original
        )
        while x in copies:
            x = copies[x]
        return x

    def _store_gradients(self) -> None:
        """Send each traced gradient to its buffer. It has been summed over the micro-batches."""
        model, self._filled = self.model.to(nn.Module), []
        whole = whole_weights(model)
        for parameter, buffer in zip(self.gradients.owners, self.gradients.buffers(), strict=True):
            if (gradient := whole.get(parameter, parameter).grad) is not None:
                buffer.try_build()
                with flow.no_grad():
                    store_gradient(buffer.to(flow.Tensor), gradient, 1 / self.grad_acc_steps)
                self._filled.append((parameter, buffer.to(flow.Tensor)))
        for parameter in (*model.parameters(), *whole.values()):
            parameter.grad = None

    def _create_states_builder(self) -> None:
        """OneFlow aborts when a variable itself must cross ranks, so the model reads copies of those that may."""
        super()._create_states_builder()
        if parallel.get_world_size() == 1:
            return
        model, builders = self.model.to(nn.Module), {}
        stays = {
            whole_weights(model).get(m.weight, m.weight) for m in model.modules() if isinstance(m, Linear)
        }
        stays.update(running_statistics(model))  # an update to a copy would be lost
        for state in (*self.model.parameters(), *self.model.buffers()):
            if state.to(flow.Tensor) not in stays:
                builders[id(state.lazy_origin_builder())] = state.lazy_origin_builder()
        for builder in builders.values():
            builder.method = lambda build=builder.method: private.identity(build())
