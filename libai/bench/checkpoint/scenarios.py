"""Reading a scenario file into cases."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from libai.bench.checkpoint.cases import MODEL_ID, STRATEGIES, Case, Layout, Sizes
from libai.bench.choices import one_of
from libai.config import yaml_syntax
from libai.config.text import read_text
from libai.errors import ConfigError

_LAYOUT = ("world_size", "tensor_parallel_size", "data_parallel_size")
_SETUP = tuple(f"setup_{key}" for key in _LAYOUT)
_SIZES = tuple(vars(Sizes()))
_SETTINGS = ("rounds", "model_id", "strategy", *_SIZES, *_LAYOUT, *_SETUP)
_KINDS = ("checkpoint_write", "checkpoint_read")


def _section(value: Any, known: Sequence[str], where: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ConfigError(f"{where} must hold keys and values, not {value!r:.60}.")
    section = {
        one_of(key, known, f"{where} has the unknown key"): item for key, item in (value or {}).items()
    }
    for key in section.keys() & {"rounds", *_SIZES, *_LAYOUT, *_SETUP}:
        if type(section[key]) is not int or section[key] < 1:
            raise ConfigError(f"{where}: {key} is {section[key]!r}. Give a whole number from 1, unquoted.")
    return section


def _items(value: Any, where: str) -> list:
    if not isinstance(value, list | None):
        raise ConfigError(f"{where} must be a list, not {value!r:.60}.")
    return value or []


def _layout(strategy: str, world: int, tensor: int | None, data: int | None, where: str) -> Layout:
    if strategy == "single" and world != 1:
        raise ConfigError(f"{where}world_size is {world}, but the strategy single has one rank.")
    if not STRATEGIES[strategy].tensor_parallel:
        if tensor not in (None, 1):
            raise ConfigError(
                f"{where}tensor_parallel_size is {tensor}, which needs a model_parallel strategy."
            )
        tensor = 1
    tensor = tensor or (max(1, world // data) if data else math.gcd(world, 4))
    data = data or max(1, world // tensor)
    if tensor * data != world:
        raise ConfigError(
            f"{where}world_size is {world}, but tensor size {tensor} x data size {data} is {tensor * data}."
        )
    return Layout(tensor, data)


def _case(kind: str, axis: str, settings: dict[str, Any], where: str) -> Case:
    model = str(settings.get("model_id", MODEL_ID))
    if not model.rstrip("/").lower().endswith(MODEL_ID.lower()):
        raise ConfigError(f"{where}: model_id is {model!r}. Use {MODEL_ID}, with num_layers and hidden_size.")
    strategy = one_of(settings.get("strategy", "single"), STRATEGIES, f"{where} has the unknown strategy")
    world, tensor, data = settings.get("world_size", 1), *map(settings.get, _LAYOUT[1:])
    layout = setup = _layout(strategy, world, tensor, data, f"{where}: ")
    if settings.keys() & set(_SETUP):
        if kind != "checkpoint_read":
            raise ConfigError(f"{where}: the setup_ sizes apply only to checkpoint_read.")
        world, tensor, data = settings.get("setup_world_size", world), *map(settings.get, _SETUP[1:])
        setup = _layout(strategy, world, tensor, data, f"{where}: setup_")
    sizes = Sizes(**{key: settings[key] for key in _SIZES if key in settings})
    most = max(layout.tensor_parallel_size, setup.tensor_parallel_size)
    if sizes.hidden_size % 4 or min(sizes.hidden_size // 4, sizes.vocab_size) < most:
        raise ConfigError(
            f"{where}: hidden_size is {sizes.hidden_size} and vocab_size is {sizes.vocab_size}. Give a "
            f"hidden_size that is a multiple of 4 from {4 * most}, and a vocab_size from {most}."
        )
    return Case(kind, axis, strategy, sizes, layout, setup, settings.get("rounds", 1))


def _cases(scenario: dict[str, Any], baseline: dict[str, Any], where: str) -> Iterator[Case]:
    kind = one_of(scenario.get("scenario"), _KINDS, f"{where} has the unknown scenario")
    settings = baseline | {key: scenario[key] for key in _SETTINGS if key in scenario}
    yield _case(kind, "baseline", settings, where)
    for index, item in enumerate(_items(scenario.get("variants"), f"{where}.variants")):
        variant = _section(item, ("axis", *_SETTINGS), place := f"{where}.variants[{index}]")
        if not variant.get("axis"):
            raise ConfigError(f"{place} has no axis. Label what it varies, such as `axis: strategy`.")
        if not (axis := str(variant["axis"]))[0].isalnum():  # a spreadsheet would run =, +, - and @
            raise ConfigError(f"{place}: axis is {axis!r:.60}. Begin it with a letter or a digit.")
        yield _case(kind, axis, settings | variant, place)


def read_scenarios(path: Path, names: Sequence[str]) -> tuple[list[Case], dict[str, Any]]:
    """The cases of the scenarios in `names` (all if it is empty), and the file's storage options."""
    top = _section(yaml_syntax.parse(read_text(path), path), ("common", "scenarios"), str(path))
    common = _section(top.get("common"), ("baseline", "storage_options", *_SETTINGS), f"{path}: common")
    baseline = _section(common.pop("baseline", None), _SETTINGS, f"{path}: common.baseline")
    if not isinstance(options := common.pop("storage_options", None) or {}, dict):
        raise ConfigError(f"{path}: common.storage_options must hold keys and values.")
    if both := sorted(common.keys() & baseline.keys()):
        raise ConfigError(f"{path}: {both[0]} is set in both common and common.baseline. Remove one.")

    named: dict[str, list[Case]] = {}
    for index, item in enumerate(_items(top.get("scenarios"), f"{path}: scenarios")):
        where = f"{path}: scenarios[{index}]"
        scenario = _section(item, ("name", "scenario", "variants", "rounds", *_SIZES), where)
        if scenario.get("name") in (None, ""):
            raise ConfigError(f"{where} has no name.")
        named.setdefault(str(scenario["name"]), []).extend(_cases(scenario, common | baseline, where))
    if not named:
        raise ConfigError(f"{path} has no scenarios, so there is nothing to run.")

    chosen: dict[str, Case] = {}
    for name in dict.fromkeys(names or named):
        for case in named[one_of(name, named, f"{path} has no scenario named")]:
            # Scenarios may share their baseline, which nobody wrote twice.
            if chosen.setdefault(key := case.id("*"), case) is not case and not (
                case.axis == "baseline" and case == chosen[key]
            ):
                raise ConfigError(f"{path}: the scenario {name} repeats the case {key[:-2]}.")
    return list(chosen.values()), options
