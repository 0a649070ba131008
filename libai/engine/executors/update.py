"""One optimizer update, the same for both executors."""

from collections.abc import Mapping
from typing import Any, Protocol

from libai.errors import ModelError
from libai.layers.update import Update
from libai.optim.gradient_hooks import hooks_on_whole_gradients
from libai.optim.update import apply_gradients, trainable_parameters


class Executor(Protocol):
    def __call__(self, update: Update) -> Mapping[str, Any]:
        """Run the forward and backward passes, and return each of the model's outputs for every micro-batch.

        Afterwards each trained parameter's `grad` holds the gradient of the mean loss, not yet reduced.
        """


def run_update(executor: Executor, optimizer: Any, update: Update) -> tuple[Mapping[str, Any], float]:
    """Compute the gradients, then reduce, clip and step. Returns the outputs, and the norm before clipping."""
    if local := [tuple(p.shape) for p in trainable_parameters(optimizer) if p.is_local]:
        raise ModelError(
            f"The optimizer has a local parameter of shape {local[0]}. Call `libai.layers.adopt.adopt(model)` after "
            "you add a plain layer to the model, and before you give its parameters to the optimizer."
        )
    with hooks_on_whole_gradients(optimizer):
        outputs = executor(update)
    return outputs, apply_gradients(optimizer)
