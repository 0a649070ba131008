"""Every module, name and config file of the original LiBai's interface exists, as original_names.txt lists them."""

import importlib
import itertools
import re
from pathlib import Path

from libai.config import get_config
from libai.errors import ConfigError
from tests.test_public_names import instance_attributes

LINES = Path(__file__).with_name("original_names.txt").read_text().splitlines()


def expanded(word):
    """As a shell expands braces."""
    parts = [part.split(",") for part in re.split(r"[{}]", word)]
    return ["".join(choice) for choice in itertools.product(*parts)]


def absent(lines):
    for homes, *words in (line.split() for line in lines if line and not line.startswith("#")):
        for home in expanded(homes):
            try:
                found = get_config(home) if home.endswith(".py") else importlib.import_module(home)
            except (ImportError, ConfigError):
                yield home
                continue
            for name in (name for word in words for name in expanded(word)):
                first, _, attribute = name.partition(".")
                owner = getattr(found, first, None)
                if owner is None or (
                    attribute
                    and not hasattr(owner, attribute)
                    and attribute not in instance_attributes(owner)
                ):
                    yield f"{home} {name}"


def test_the_whole_interface_exists():
    assert list(absent(LINES)) == []


def test_what_is_absent_is_noticed():
    lines = [
        "libai.nothing x",
        "libai.layers {Linear,Lunar} Linear.{weight,wait}",
        "common/train.py train plane",
    ]
    assert list(absent(lines)) == [
        "libai.nothing",
        "libai.layers Lunar",
        "libai.layers Linear.wait",
        "common/train.py plane",
    ]
