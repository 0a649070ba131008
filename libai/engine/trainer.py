"""The training loop, and one update in eager and in graph mode."""

import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from libai import parallel
from libai.data import seek
from libai.data.seeding import seed_generators
from libai.engine.hooks.base import HookBase
from libai.errors import ConfigError, DataError, TrainingError
from libai.kernels.precision import mixed_precision
from libai.layers.micro_batch import count_rows
from libai.models.contract import mean_over_ranks
from libai.models.utils import GraphBase
from libai.optim.update import apply_gradients, split_gradients_at_once
from libai.parallel import shards
from libai.pipeline.runner import Runner
from libai.runtime import flow
from libai.utils import progress
from libai.utils.events import EventStorage, get_event_storage

__all__ = ["EagerTrainer", "GraphTrainer", "HookBase", "TrainerBase"]

Batch = dict[str, Any]


class TrainerBase:
    """A loop of `run_step` calls with hooks around them. An iteration is one optimizer update."""

    storage: EventStorage

    def __init__(self) -> None:
        self._hooks: list[HookBase] = []
        self.iter = self.start_iter = self.max_iter = 0

    def register_hooks(self, hooks: Iterable[HookBase | None]) -> None:
        """Hooks run in the order in which they were registered."""
        for hook in hooks:
            if hook is not None:
                if not isinstance(hook, HookBase):
                    raise TypeError(f"A hook must be an instance of HookBase, not {hook!r}.")
                hook.trainer = weakref.proxy(self)
                self._hooks.append(hook)

    def train(self, start_iter: int, max_iter: int) -> None:
        self.iter = self.start_iter = start_iter
        self.max_iter = max_iter
        with EventStorage(start_iter) as self.storage:
            try:
                self.before_train()
                for self.iter in range(start_iter, max_iter):
                    self.storage.iter = self.iter
                    self.before_step()
                    self.run_step()
                    progress.note("updated")
                    self.after_step()
                self.iter = self.storage.iter = max_iter
            finally:
                self.after_train()
                progress.note("ended")

    def before_train(self) -> None:
        for hook in self._hooks:
            hook.before_train()

    def before_step(self) -> None:
        for hook in self._hooks:
            hook.before_step()

    def run_step(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def after_step(self) -> None:
        for hook in self._hooks:
            hook.after_step()

    def after_train(self) -> None:
        with ExitStack() as stack:  # every hook gets its turn, even if one fails
            for hook in reversed(self._hooks):
                stack.callback(hook.after_train)

    @staticmethod
    def write_metrics(loss_dict: Mapping[str, Any], data_time: float, prefix: str = "") -> None:
        """Store each output's mean over the micro-batches, and stop at a loss that is not finite."""
        storage, metrics = get_event_storage(), mean_over_ranks(loss_dict)
        total = sum(value for key, value in metrics.items() if "loss" in key)
        if not math.isfinite(total):
            raise TrainingError(
                f"The loss is not finite at iteration {storage.iter}: {metrics}. "
                "Lower optim.lr, warm up for longer, or look for NaN in the data."
            )
        for name, value in {**metrics, "data_time": data_time, f"{prefix}total_loss": total}.items():
            storage.put_scalar(name, value)


class _Updater(TrainerBase):
    """What the two modes share: fetching an update's micro-batches, and accounting for it."""

    def __init__(self, data_loader: Any, grad_acc_steps: int) -> None:
        super().__init__()
        self.data_loader, self.grad_acc_steps = data_loader, grad_acc_steps
        self.seed = self.consumed_samples = self.consumed_tokens = 0
        self.consumed_rows = 0  # these number the dropout masks; a collate_fn may make several of a sample
        self._batches: Iterator[Any] | None = None

    def state_dict(self) -> dict[str, int]:
        return {"samples": self.consumed_samples, "rows": self.consumed_rows, "tokens": self.consumed_tokens}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.consumed_samples, self.consumed_tokens = state["samples"], state["tokens"]
        self.consumed_rows = state["rows"]
        seek(self.data_loader, self.consumed_samples)
        self._batches = None

    def _next(self) -> Any:
        if self._batches is None or (data := next(self._batches, None)) is None:
            self._batches = iter(self.data_loader)  # a loader that ends starts again
            if (data := next(self._batches, None)) is None:
                raise DataError("The train loader gives no batches.")
        return data

    def run_step(self, get_batch: Callable[..., Batch], input_placement_device: str = "cuda") -> None:
        start, mixup = time.perf_counter(), getattr(self.data_loader, "mixup_func", None)
        data = [self._next() for _ in range(self.grad_acc_steps)]
        # For users' own random ops: the same draws after a resume, and on every replica.
        seed_generators("update", self.seed, self.consumed_samples)
        batches = [get_batch(one, input_placement_device, mixup) for one in data]
        data_time = time.perf_counter() - start

        outputs, grad_norm = self._update(batches)
        self.write_metrics(outputs, data_time)
        storage = get_event_storage()
        if not math.isfinite(grad_norm):
            raise TrainingError(
                f"The gradient norm is {grad_norm} at iteration {storage.iter}. Lower optim.lr."
            )
        storage.put_scalar("grad_norm", grad_norm)
        rows, size = sum(map(count_rows, batches)), getattr(self.data_loader, "batch_size", None)
        self.consumed_rows += rows
        self.consumed_samples += len(batches) * size * parallel.get_data_parallel_size() if size else rows
        storage.samples = self.consumed_samples
        storage.tokens = self.consumed_tokens = self.consumed_tokens + sum(map(_count_tokens, batches))

    def _update(self, batches: Sequence[Batch]) -> tuple[Mapping[str, Any], float]:
        raise NotImplementedError


def _count_tokens(batch: Batch) -> int:
    return sum(
        x.numel() for name, x in batch.items() if name.endswith("input_ids") and isinstance(x, flow.Tensor)
    )


class EagerTrainer(_Updater):
    def __init__(
        self, model: Any, data_loader: Any, optimizer: Any, grad_acc_steps: int = 1, *, amp: bool = False
    ) -> None:
        super().__init__(data_loader, grad_acc_steps)
        self.model, self.optimizer, self.runner = model, optimizer, Runner(model)
        self._amp = amp
        split_gradients_at_once(optimizer)

    def _update(self, batches: Sequence[Batch]) -> tuple[Mapping[str, Any], float]:
        with mixed_precision(self._amp, parallel.get_mesh().device_type):
            outputs = self.runner(batches, self.seed, self.consumed_rows)
        return outputs, apply_gradients(self.optimizer)


class GraphTrainer(_Updater):
    def __init__(self, graph: Any, data_loader: Any, grad_acc_steps: int = 1) -> None:
        super().__init__(data_loader, grad_acc_steps)
        if not isinstance(graph, GraphBase):
            raise ConfigError(
                f"The training graph {type(graph).__name__} must derive from libai.models.utils.GraphBase."
            )
        self.graph = graph

    def _update(self, batches: Sequence[Batch]) -> tuple[Mapping[str, Any], float]:
        self.graph.seed, self.graph.first_sample = self.seed, self.consumed_rows
        outputs = self.graph(
            **{name: _joined(name, [batch[name] for batch in batches]) for name in batches[0]}
        )
        return outputs, self.graph.grad_norm


def _joined(name: str, parts: Sequence[Any]) -> Any:
    """Micro-batches as a graph takes them: each rank's own rows, one micro-batch after the other."""
    first = parts[0]
    if len(parts) == 1 or not isinstance(first, flow.Tensor):
        return first
    if len(shapes := {tuple(part.shape) for part in parts}) > 1:
        raise DataError(
            f"The field {name!r} has the shapes {sorted(shapes)} within one update, but a graph needs one. "
            "Pad in a collate_fn given to the loader builder, or set graph.enabled=False."
        )
    local = flow.cat([part.to_local() for part in parts]) if shards.local_slices(first) else first.to_local()
    return shards.from_local(
        local, (len(parts) * first.shape[0], *first.shape[1:]), first.placement, first.sbp
    )
