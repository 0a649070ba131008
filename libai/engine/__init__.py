"""Setting up a run, and the training loop. `libai.engine.plan` can be imported without loading OneFlow."""

from typing import TYPE_CHECKING

from libai.utils.lazy_names import lazy_names

if TYPE_CHECKING:
    from libai.engine.default import DefaultTrainer
    from libai.engine.startup import default_setup

__all__ = ["DefaultTrainer", "default_setup"]
__getattr__ = lazy_names(
    __name__, {"libai.engine.default": "DefaultTrainer", "libai.engine.startup": "default_setup"}
)
