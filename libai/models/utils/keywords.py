"""A model's `cfg` section as constructor arguments."""

import inspect
import logging
from collections.abc import Collection, Mapping
from typing import Any

from libai.utils.logger import log_first_n


def keywords_from(
    cfg: Mapping[str, Any], model_class: type, for_heads: Collection[str] = ()
) -> dict[str, Any]:
    """The keys of `cfg` that the constructor takes. Projects keep their own keys there too, so others are
    named rather than refused. Those in `for_heads` are read by the classes that wrap this one."""
    known = inspect.signature(model_class).parameters
    name_unread(model_class, [key for key in cfg if key not in known and key not in for_heads])
    return {key: cfg[key] for key in cfg if key in known}


def name_unread(model_class: type, keys: Collection[str]) -> None:
    if keys:
        message = f"{model_class.__name__} itself does not read these keys of its cfg: {', '.join(keys)}."
        log_first_n(logging.WARNING, message, key="message")


def arguments_in(names: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()` on entry. Exporting a model reads them."""
    return {name: value for name, value in names.items() if name not in ("self", "__class__")}
