"""Saved configs as flat tables of dotted keys, to tell how two of them differ."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from libai.config import yaml_syntax
from libai.config.references import SOURCES_KEY, summary
from libai.config.text import read_text


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict | list) or not value:
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flatten(item, f"{prefix}.{key}".lstrip(".")).items()}


def read_flat(path: Path) -> dict[str, Any]:
    """A YAML config's values as written. Nothing is imported or run, and saved sources appear as digests."""
    data = yaml_syntax.parse(read_text(path), path)
    if isinstance(data, dict) and SOURCES_KEY in data and str(data.get("_version_")) == "2":
        data[SOURCES_KEY] = summary(data[SOURCES_KEY], path)
    return flatten(data)


def differing(*configs: Mapping[str, Any]) -> dict[str, list[Any]]:
    """For each key on which flat configs disagree, its value in each."""
    table = {key: [cfg.get(key, "unset") for cfg in configs] for key in sorted(set().union(*configs))}
    return {key: values for key, values in table.items() if len(set(map(repr, values))) > 1}


def without_secrets(key: str, value: Any) -> Any:
    """A value fit for a log or a page: no storage options, and no password or query in a URL."""
    if "storage_options" in key and value is not None:
        return "***"
    if isinstance(value, str) and "://" in value:
        return re.sub(r"(?<=://)[^/]*@", "***@", value).partition("?")[0]
    return value
