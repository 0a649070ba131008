"""Nested Python state as strict JSON, with its tensors and arrays set aside.

What JSON lacks is written as an object with the key `$`, which says what it stands for.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from libai.errors import CheckpointError
from libai.runtime import flow
from libai.utils.user_code import is_plain_set

MAX_DEPTH = 64
# The factories of a `defaultdict` that can be stored, by name.
_DEFAULTS = {factory.__name__: factory for factory in (int, float, list, set, dict)}


def encode(value: Any, path: str, tensors: dict[str, Any], depth: int = 0) -> Any:
    """The JSON form of `value`. Tensors and arrays are added to `tensors`, under keys made from `path`."""
    if depth > MAX_DEPTH:
        raise CheckpointError(f"{path:.100} is nested more than {MAX_DEPTH} deep, or contains itself.")

    def child(name: Any, item: Any) -> Any:
        return encode(item, f"{path}/{name}", tensors, depth + 1)

    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | flow.Tensor):
        while path in tensors:
            path += "'"
        if isinstance(value, flow.Tensor) and value.is_global and flow.sbp.partial_sum in value.sbp:
            # A sum over a split tensor is one, and its owner should not have to know.
            summed = [flow.sbp.broadcast if sbp == flow.sbp.partial_sum else sbp for sbp in value.sbp]
            value = value.detach().to_global(sbp=summed)
        tensors[path] = value
        kind = "array" if isinstance(value, np.ndarray) else "global" if value.is_global else "tensor"
        return {"$": kind, "value": path}
    if isinstance(value, list | tuple):
        items = [child(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$": "tuple", "value": items}
    if isinstance(value, deque):
        return {"$": "deque", "value": [child(*each) for each in enumerate(value)], "maxlen": value.maxlen}
    if is_plain_set(value):
        return {"$": "set", "value": [child(item, item) for item in sorted(value, key=repr)]}
    if isinstance(value, Mapping):
        default = default_of(value)
        if not default and all(isinstance(key, str) and key != "$" for key in value):
            return {key: child(key, item) for key, item in value.items()}
        pairs = [[child(key, key), child(key, item)] for key, item in value.items()]
        return {"$": "dict", "value": pairs, **({"default": default} if default else {})}
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Use numbers, strings, lists, "
        "tuples, deques, dicts, sets of numbers or strings, NumPy arrays and tensors."
    )


def default_of(mapping: Mapping) -> str:
    """What `mapping` gives for a missing key. Its owner's `counts[key] += 1` must still work after a resume."""
    if isinstance(mapping, Counter):
        return "Counter"
    factory = getattr(mapping, "default_factory", None)
    return next((name for name, known in _DEFAULTS.items() if known is factory), "")


def with_default(items: dict, default: str) -> dict:
    """`items` as the kind of dict that `default_of` has named."""
    if default == "Counter":
        return Counter(items)
    return defaultdict(_DEFAULTS[default], items) if default in _DEFAULTS else items


def decode(node: Any, make_tensor: Callable[[str, str], Any], depth: int = 0) -> Any:
    """The inverse of `encode`. `make_tensor(kind, key)` supplies each tensor and array."""
    if depth > MAX_DEPTH:
        raise ValueError(f"its state is nested more than {MAX_DEPTH} deep")

    def child(item: Any) -> Any:
        return decode(item, make_tensor, depth + 1)

    match node:
        case {"$": "float", "value": text}:
            return float(text)
        case {"$": "tuple", "value": items}:
            return tuple(map(child, items))
        case {"$": "deque", "value": items, "maxlen": int() | None as maxlen}:
            return deque(map(child, items), maxlen)
        case {"$": "set", "value": items}:
            return set(map(child, items))
        case {"$": "dict", "value": pairs}:
            return with_default({child(key): child(item) for key, item in pairs}, node.get("default", ""))
        case {"$": "array" | "tensor" | "global" as kind, "value": key}:
            return make_tensor(kind, key)
        case {"$": _}:
            raise ValueError(f"{node!r:.60} stands for nothing")
        case dict():
            return {key: child(item) for key, item in node.items()}
        case list():
            return [child(item) for item in node]
    return node
