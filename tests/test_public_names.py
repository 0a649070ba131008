"""Everything in public_names.txt is a promise: additions pass, and removals and renames fail.

`python -m tests.test_public_names [libai.dotted.name ...]` adds those names to the list, with whatever is new in
the packages' `__all__`, the pinned signatures, the templates' imports, configs/common and the command line. It
drops nothing.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
from enum import Enum
from functools import partial
from pathlib import Path

import pytest

from libai import cli
from libai.config import LazyConfig, default_argument_parser
from libai.config.nodes import unresolved
from libai.launch import __main__ as launcher
from libai.pipeline import schedule_names
from tests.parsers import parser_of, usages
from tests.ranks import ROOT

LIST = Path(__file__).with_name("public_names.txt")
COMMON = ROOT / "configs" / "common"
PACKAGES = (
    "checkpoint config data data.data_utils data.datasets engine evaluation hub inference kernels layers"
)
PACKAGES += " models models.utils optim pipeline report scheduler tokenizer"


def instance_attributes(cls):
    """The names that the code of a class and its bases assigns to on `self`, or declares."""
    for base in getattr(cls, "__mro__", ()):
        if base.__module__.startswith("libai."):
            yield from vars(base).get("__annotations__", ())
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                match node:
                    case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                        yield node.attr


def find(name):
    """The object with that import path; None for an attribute that only instances have."""
    parent, _, last = name.rpartition(".")
    owner = pkgutil.resolve_name(parent)
    if hasattr(owner, "__path__") and not hasattr(owner, last):
        return importlib.import_module(name)
    return None if not hasattr(owner, last) and last in instance_attributes(owner) else getattr(owner, last)


def signature(found):
    """The parameters as in `a, b=, *, c=, **`, where `=` marks a default; None if it is not ours to call."""
    if isinstance(found, type):
        if issubclass(found, Enum | BaseException):
            return None
        if hasattr(found, "_fields"):
            return ", ".join(name + "=" * (name in found._field_defaults) for name in found._fields)
        found = found.__init__
    if not inspect.isroutine(found) or not getattr(found, "__module__", "").startswith("libai."):
        return None
    words = []
    for each in inspect.signature(found).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not {"*", "*..."} & set(words):
            words.append("*")
        word = {each.VAR_POSITIONAL: "*...", each.VAR_KEYWORD: "**"}.get(each.kind, each.name)
        words += [word + "=" * (each.default is not each.empty)] * (word != "self")
    return ", ".join(words)


def still_takes(pinned, now):
    """Whether every call that fitted the `pinned` signature fits the present one."""
    old, new = ([word for word in text.split(", ") if word] for text in (pinned, now))
    old_places, new_places = (
        [word.rstrip("=") for word in re.findall(r"[\w=]+", text.partition("*")[0])] for text in (pinned, now)
    )
    kept = all(word in new or f"{word}=" in new for word in old if word != "*")
    none_required = all(word in old or word[-1] == "=" or word[0] == "*" for word in new)
    return kept and none_required and new_places[: len(old_places)] == old_places


def dotted_keys(value, path):
    if isinstance(value, dict):
        for key in value.keys() - {"_target_"}:
            yield from dotted_keys(value[key], f"{path}.{key}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from dotted_keys(value[0], f"{path}.0")
    yield path


def config_lines():
    for file in COMMON.rglob("*.py"):
        for section, value in unresolved(LazyConfig.load(file)).items():
            # A model's keys are those of the file's `cfg`, and the sizes of a vision model share one set.
            inherits = file.parent.parent.name == "models" and "\nfrom ." in file.read_text()
            shallow = "cfg" in value or inherits
            for key in [section] if shallow else dotted_keys(value, section):
                if not re.search(r"\.(transform|transforms)\.", key):
                    yield f"config {file.relative_to(COMMON)} {key}"


def command_lines():
    mains = [partial(importlib.import_module(f"libai.cli.{name}").main, []) for name in cli.COMMANDS]
    parsers = [parser_of(main) for main in (partial(cli.main, []), *mains, launcher.main)]
    (script := default_argument_parser()).prog = "tools/train_net.py"
    yield from (f"command {usage}" for parser in (*parsers, script) for usage in usages(parser))
    yield from (f"command libai schedule {name}" for name in schedule_names())


def pinned(kind):
    return [line for line in LIST.read_text().splitlines() if line.startswith(kind)]


def pinned_names():
    """Names with their signatures. A name has one line for each signature that was ever promised."""
    parts = (line.partition("(") for line in pinned("libai."))
    return [(name, words[:-1] if words else None) for name, _, words in parts]


def faults_of_names():
    for name, was in pinned_names():
        try:
            now = signature(find(name))
        except (AttributeError, ImportError):
            yield f"{name} is gone"
        else:
            if was is not None and (now is None or not still_takes(was, now)):
                yield f"{name} took ({was}), and takes ({now})"


def test_names_and_their_parameters_are_kept():
    assert not list(faults_of_names())


def names_that_templates_import():
    """Users copy projects/ and configs/, so whatever those files import ends up in users' own code."""
    for file in (*ROOT.glob("projects/**/*.py"), *ROOT.glob("configs/**/*.py"), *ROOT.glob("tools/*.py")):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "libai":
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_what_the_templates_import_is_promised():
    assert not set(names_that_templates_import()) - set(dict(pinned_names()))


@pytest.mark.parametrize("kind, lines", [("config ", config_lines), ("command ", command_lines)])
def test_config_keys_and_commands_are_kept(kind, lines):
    assert pinned(kind) and not set(pinned(kind)) - set(lines())


def test_which_changes_of_a_signature_pass():
    was = "a, b=, *, c=, **"
    for now in was, "a=, b=, d=, *, c=, e=, **", "a, b=, c=, **":
        assert still_takes(was, now), now
    broken = "b=, a=, *, c=, **", "a, x=, *, c=, **", "a, b, *, c=, **", "a, *, b=, c=, **", "a, b=, *, **"
    for now in *broken, "a, b=, *, c=", "a, b=, *, c=, d, **", "a, d=, b=, *, c=, **":
        assert not still_takes(was, now), now


def extend_list(more_names):
    if faults := list(faults_of_names()):
        sys.exit("\n".join(faults))
    names = {*dict(pinned_names()), *more_names, *names_that_templates_import()}
    for package in map(importlib.import_module, (f"libai.{name}" for name in PACKAGES.split())):
        names.update(f"{package.__name__}.{name}" for name in package.__all__)
    lines = [
        name if (words := signature(find(name))) is None else f"{name}({words})" for name in sorted(names)
    ]
    lines = sorted({*pinned("libai."), *lines})
    for kind, present in ("config ", config_lines), ("command ", command_lines):
        lines += sorted({*pinned(kind), *present()})
    LIST.write_text(
        "\n".join(["# See test_public_names.py. `=` marks a parameter with a default.", *lines, ""])
    )


if __name__ == "__main__":
    extend_list(sys.argv[1:])
