"""In saved YAML, `{_built_: "config.py:model.loss"}` and the `_sources_` that such references point into."""

import logging
import os
from typing import Any

from libai.config.nodes import as_config
from libai.config.python_files import run_config_file
from libai.config.sources import Sources, note_objects, origin_of, recording, root_of
from libai.config.yaml_syntax import Verbatim
from libai.errors import ConfigError

logger = logging.getLogger(__name__)
SOURCES_KEY = "_sources_"


class ReferenceWriter:
    """Collects the sources of the objects that one save refers to."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}  # by reference
        self._names: dict[Sources, str] = {}
        self._states: dict[Sources, dict[str, str]] = {}

    def reference(self, value: Any) -> str | None:
        """None if no config file built `value`."""
        if (origin := origin_of(value)) is None:
            return None
        if origin.sources not in self._names:
            name = origin.sources.path.name.replace(":", "_")
            self._names[origin.sources] = name + f"-{len(self._names)}" * (name in self._names.values())
        self._states.setdefault(origin.sources, {})[origin.key] = origin.state
        self.objects[reference := f"{self._names[origin.sources]}:{origin.key}"] = value
        return reference

    def section(self) -> dict[str, Any]:
        section = {}
        for sources, name in self._names.items():
            section[name] = data = dict(objects=self._states[sources], **sources.as_data())
            for file in data["files"].values():
                file["text"] = Verbatim(file["text"])
        return section


def _entries(section: Any, where: object) -> list[tuple[str, Sources, dict[str, str]]]:
    try:
        return [
            (name, Sources.from_data(data), {str(key): state for key, state in data["objects"].items()})
            for name, data in section.items()
        ]
    except (AttributeError, KeyError, TypeError):
        raise ConfigError(
            f"{where}: {SOURCES_KEY} is not as LiBai wrote it. Restore the file, or start from the Python config."
        ) from None


def build_objects(section: Any, where: object) -> dict[str, Any]:
    """Run the saved sources. Returns the objects by reference, and warns of those that come out differently."""
    objects = {}
    for name, sources, states in _entries(section, where):
        with recording(sources):
            values = run_config_file(sources.path)
        roots = dict.fromkeys(map(root_of, states))
        built = note_objects({root: as_config(values[root]) for root in roots if root in values}, sources)
        objects.update({f"{name}:{key}": value for key, value in built.items()})
        origins = {key: origin_of(built[key]) for key in states if key in built}
        changed = [key for key, origin in origins.items() if origin and origin.state != states[key]]
        # Every rank loads the config. OneFlow sets RANK to -1 in a process that has no launcher.
        if changed and os.environ.get("RANK", "0") in ("0", "-1"):
            logger.warning(
                "%s: its copy of %s builds %s with other values than when it was saved, so a rerun may differ. "
                "Does the config read a variable of the environment, a file or a random number? A LazyCall "
                "would save its arguments.",
                *(where, name, ", ".join(changed)),
            )
    return objects


def summary(section: Any, where: object) -> dict[str, str]:
    """A digest of each source, to compare two saved configs by. Nothing is run."""
    return {name: sources.digest() for name, sources, _ in _entries(section, where)}
