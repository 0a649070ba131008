"""What model files share."""

import importlib
from typing import Any

from libai.models.utils.weight_init import init_method_normal, scaled_init_method_normal

__all__ = ["GraphBase", "init_method_normal", "scaled_init_method_normal"]


def __getattr__(name: str) -> Any:
    """The original also has its graph and its loaders here. They need the models, so they are imported on first use."""
    if name == "GraphBase":
        return importlib.import_module(f"{__name__}.graph_base").GraphBase
    if not name.endswith(("LoaderHuggerFace", "LoaderLiBai")):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.model_loader"), name)
