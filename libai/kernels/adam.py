"""The step of OneFlow's Adam and AdamW, with the gradients' factor in its kernel, and for many parameters at once."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from libai.kernels.table import choose
from libai.runtime import flow
from libai.runtime.optimizers import intercepting_adam_updates, is_strided


@contextlib.contextmanager
def adam_scaling_gradients(scale: float) -> Iterator[None]:
    """Around `optimizer.step()`, which then multiplies the gradients by `scale`.

    Where the table has a kernel for many parameters at once, they are updated on leaving.
    """
    waiting: dict[tuple, list[list[flow.Tensor]]] = defaultdict(list)

    def update(
        alone: Callable[..., None], tensors: Sequence[flow.Tensor], amsgrad: bool, **options: Any
    ) -> None:
        # Only OneFlow's op for one parameter is patched to write to a strided tensor. A global one never is strided.
        is_special = amsgrad or (tensors[0].is_local and any(map(is_strided, tensors)))
        kernel = None if is_special else choose("adam_update", *tensors)
        if kernel is None:
            alone(tensors, scale=scale, amsgrad=amsgrad, **options)
        elif (own := [x.to_local() if x.is_global else x for x in tensors])[0].numel():
            key = kernel, *options.items()
            waiting[key].append(own)

    with intercepting_adam_updates(update):
        yield
    for (kernel, *options), parameters in waiting.items():
        kernel(parameters, scale, **dict(options))
