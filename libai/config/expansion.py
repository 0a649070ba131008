"""Refuse a YAML config whose `${...}` would expand without bound.

omegaconf sets no limit of its own, so ten short lines can ask for gigabytes. This lets omegaconf resolve a
scratch copy of the config, and stops it at our limits.
"""

from collections.abc import Callable
from typing import Any

from omegaconf import Container, DictConfig
from omegaconf.errors import OmegaConfBaseException

from libai.config.nodes import as_config, join, watch_interpolations
from libai.config.text import MAX_BYTES
from libai.config.yaml_syntax import MAX_DEPTH, MAX_NODES
from libai.errors import ConfigError

_ENDLESS = f"leads back to itself, or through more than {MAX_DEPTH} interpolations"


class _OverLimit(BaseException):
    """Not an Exception, because omegaconf would catch that and go on with a resolver's default."""


def check_expansion(data: dict[Any, Any], source: object) -> None:
    meter, scratch = _Meter(), as_config(data)
    watch_interpolations(scratch, meter.resolve)
    try:
        meter.read_all(scratch, "")
    except _OverLimit as problem:
        raise ConfigError(f"{source}: {meter.key} {problem}. Write the value out.") from None


class _Meter:
    def __init__(self) -> None:
        self.values = self.characters = self.depth = 0
        self.key = ""  # of the value, as written, that is being expanded

    def read_all(self, node: Any, prefix: str, hops: int = 0) -> None:
        """Read every value under `node`, to which `hops` interpolations have led."""
        for key in node.keys() if isinstance(node, DictConfig) else range(len(node)):
            if hops:
                self._count(1, 0, hops)
            else:
                self.key = join(prefix, key)
            before = self.values
            try:
                value = node[key]
            except OmegaConfBaseException as error:
                if "Recursive interpolation" in str(error) or "to parent node" in str(error):
                    raise _OverLimit(_ENDLESS) from None
                continue  # An override may yet supply what is missing.
            if isinstance(value, Container):
                self.read_all(value, self.key, hops + (self.values > before))

    def resolve(self, text: str, evaluate: Callable[[], Any]) -> Any:
        self.depth += 1
        try:
            self._count(text.count("${"), 0, self.depth)
            result = evaluate()
        finally:
            self.depth -= 1
        self._count(0, len(result) if isinstance(result, str) else 0, 0)
        return result

    def _count(self, values: int, characters: int, depth: int) -> None:
        self.values, self.characters = self.values + values, self.characters + characters
        if depth > MAX_DEPTH:
            raise _OverLimit(_ENDLESS)
        if self.values > MAX_NODES or self.characters > MAX_BYTES:
            raise _OverLimit(f"takes the config's interpolations past {MAX_NODES} values or 1 MiB of text")
