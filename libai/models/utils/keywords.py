"""A model's `cfg` section as constructor arguments."""

import inspect
import logging
from typing import Any

from libai.utils.logger import log_first_n


def keywords_from(cfg: Any, model_class: type) -> dict[str, Any]:
    """The keys of `cfg` that the constructor takes. Projects keep their own keys there too, so others are
    named rather than refused."""
    known = inspect.signature(model_class).parameters
    if others := [key for key in cfg if key not in known]:
        message = f"{model_class.__name__} itself does not read these keys of its cfg: {', '.join(others)}."
        log_first_n(logging.WARNING, message, key="message")
    return {key: cfg[key] for key in cfg if key in known}
