"""One pass over a test set, on any layout, in which each sample counts exactly once."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from libai.evaluation.base import DatasetEvaluator, DatasetEvaluators
from libai.layers.micro_batch import count_rows
from libai.models.contract import Outputs, run_model, sum_over_ranks
from libai.runtime import flow, nn
from libai.utils import distributed as dist
from libai.utils import shards
from libai.utils.logger import log_every_n_seconds

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def inference_context(model: Any) -> Iterator[None]:
    """Evaluation mode without gradients, for a module or a graph of one. Each layer gets its own mode back."""
    root = model if isinstance(model, nn.Module) else model.model.to(nn.Module)
    modes = {module: module.training for module in root.modules()}
    root.eval()
    try:
        with flow.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def inference_on_dataset(
    model: Any,
    data_loader: Any,
    batch_size: int,
    eval_iter: float,
    get_batch: Callable[..., dict[str, Any]],
    input_placement_device: str,
    evaluator: Any,
) -> dict[str, Any]:
    """What `evaluator` makes of the model's outputs, on every rank.

    `batch_size` is that of all data ranks together. At most `eval_iter` times one rank's batch size samples
    are scored, so that the layout does not change which they are.
    """
    if not isinstance(evaluator, DatasetEvaluator) and not hasattr(evaluator, "process"):
        evaluator = DatasetEvaluators(evaluator or [])
    evaluator.reset()
    sampler: Any = getattr(data_loader, "batch_sampler", None)
    limit = int(eval_iter * (batch_size // dist.get_data_parallel_size()))
    batches, remaining = itertools.islice(data_loader, int(eval_iter)), None
    if hasattr(sampler, "limit"):
        sampler.limit(limit)
        batches, remaining = iter(data_loader), sampler.num_real
        if limit < len(data_loader.dataset):
            logger.info(
                "train.evaluation.eval_iter limits this to %d of %d samples", limit, len(data_loader.dataset)
            )
    seen = 0
    with inference_context(model):
        for data in batches:
            fields = get_batch(data, input_placement_device)
            rows, ranks = count_rows(fields), dist.get_data_parallel_size()
            real = np.arange(rows)
            if remaining is not None:
                # Each data rank's real rows come first in its block.
                own = min(remaining, rows // ranks)
                remaining -= own
                counts = dist.all_gather_array(np.array([own]))[:: dist.get_tensor_parallel_size(), 0][:ranks]
                real = np.concatenate(
                    [rank * (rows // ranks) + np.arange(n) for rank, n in enumerate(counts)]
                )
            inputs, outputs = _score(model, fields, real, max(rows, batch_size))
            if dist.is_main_process():
                evaluator.process(inputs, outputs)
            if seen:
                log_every_n_seconds(logging.INFO, f"Evaluated {seen} samples", n=30)
            seen += len(real)
    return dist.broadcast_py_object(dict(evaluator.evaluate() or {}))


def _take(fields: Mapping[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """The given rows of a global batch, as a global batch."""

    def take(x: flow.Tensor) -> flow.Tensor:
        whole = dist.tton(x)[rows]
        held = shards.slices_of(whole.shape, x.placement, x.sbp, dist.get_rank())
        local = flow.tensor(np.ascontiguousarray(whole[held or ()]), dtype=x.dtype)
        return shards.from_local(local, whole.shape, x.placement, x.sbp)

    return {name: take(x) if isinstance(x, flow.Tensor) else x for name, x in fields.items()}


def _score(model: Any, fields: dict[str, Any], real: np.ndarray, size: int) -> tuple[dict, Outputs]:
    """Inputs and outputs of the `real` rows, as local tensors on rank 0."""
    padding = size - len(real)
    if padding:  # a graph has one input shape
        fields = _take(fields, np.concatenate([real, np.full(padding, real[0])]))
    outputs = run_model(model, fields)
    scalars = [
        key
        for key, x in outputs.items()
        if isinstance(x, flow.Tensor) and x.numel() == 1 and x.ndim < (size > 1) + 1
    ]
    sums, weights = _weighted(outputs, scalars, size)
    if padding and scalars:
        # A scalar is a mean that has the padding in it. A batch of nothing but padding tells how much.
        padded = _weighted(run_model(model, _take(fields, np.zeros(size, int))), scalars, size)
        sums, weights = sums - padded[0] * padding / size, weights - padded[1] * padding / size

    def trimmed(x: Any) -> Any:
        if not isinstance(x, flow.Tensor):
            return x
        x = dist.tensor_to_rank0(x, device="cpu", to_local=True)
        by_row = padding and dist.is_main_process() and x.ndim and x.shape[0] % size == 0
        return x[: x.shape[0] // size * len(real)] if by_row else x

    means = {
        key: flow.tensor(s / w if w > 1e-6 else 0.0) for key, s, w in zip(scalars, sums, weights, strict=True)
    }
    results = {key: means[key] if key in means else trimmed(x) for key, x in outputs.items()}
    inputs = {name: trimmed(x) for name, x in fields.items()}
    return inputs, Outputs(results, dict(zip(scalars, weights.tolist(), strict=True)))


def _weighted(outputs: Outputs, keys: list[str], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For each scalar, its value times its weight, and that weight: scored tokens, or else rows."""
    counted = [key for key in keys if key in outputs.weights]
    totals = sum_over_ranks([outputs[key] for key in keys] + [outputs.weights[key] for key in counted])
    counts = dict(zip(counted, totals[len(keys) :], strict=True))
    weights = np.array([counts.get(key, rows) for key in keys], np.float64)
    return np.array(totals[: len(keys)]) * weights, weights
