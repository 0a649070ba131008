"""The built-in pipeline schedules, and building any schedule by name."""

import operator
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, TypeVar

from libai.errors import ConfigError
from libai.pipeline.actions import Action, Schedule
from libai.pipeline.check import check_owners, check_schedule

# (rank, ranks, micro_batches, chunks) -> that rank's actions, and (ranks, chunks) -> each stage's rank.
_Recipe = Callable[[int, int, int, int], Iterable[Any]]
_Owners = Callable[[int, int], Sequence[int]]
_R = TypeVar("_R", bound=_Recipe)

_DEFAULT_CHUNKS = 2
_recipes: dict[str, _Recipe] = {}


def register_schedule(name: str, owners: _Owners | None = None) -> Callable[[_R], _R]:
    """Decorate `f(rank, ranks, micro_batches, chunks)`, which gives one rank's `Action`s in order.

    `owners(ranks, chunks)` gives the rank of each stage; by default rank r holds stage r alone.
    """
    if not isinstance(name, str) or not name or "." in name:
        raise ConfigError(f'Write @register_schedule("name") with a name that has no dot, not {name!r}.')
    if name in _recipes and _recipes[name].__module__ == __name__:
        raise ConfigError(f"{name!r} is a built-in schedule; register yours under another name.")

    def register(recipe: _R) -> _R:
        # On the function, so that its import path is enough to find both.
        recipe.stage_owners = owners  # type: ignore[attr-defined]
        _recipes[name] = recipe
        return recipe

    return register


def schedule_names() -> list[str]:
    """The built-in schedules, then the registered ones."""
    return list(_recipes)


def stage_owners(name: str, ranks: int, chunks: int = _DEFAULT_CHUNKS) -> tuple[int, ...]:
    """The pipeline rank of each stage. Of the built-in schedules, only `interleaved` has settable chunks."""
    recipe = _find(name)
    _check_count("pipeline ranks", ranks)
    _check_count("chunks per rank", chunks)
    place = getattr(recipe, "stage_owners", None)
    owners = tuple(place(ranks, chunks) if place else range(ranks))
    check_owners(name, owners, ranks)
    if recipe.__module__ == __name__ and chunks not in (_DEFAULT_CHUNKS, len(owners) // ranks):
        raise ConfigError(
            f"The schedule {name} always has {len(owners) // ranks} chunk(s) per rank, not {chunks}. "
            "Leave the number of chunks unset, or use interleaved."
        )
    return owners


def build_schedule(name: str, ranks: int, micro_batches: int, chunks: int = _DEFAULT_CHUNKS) -> Schedule:
    """The checked schedule called `name`, or made by the function at the dotted import path `name`."""
    schedule = draft_schedule(name, ranks, micro_batches, chunks)
    check_schedule(schedule)
    return schedule


def draft_schedule(name: str, ranks: int, micro_batches: int, chunks: int = _DEFAULT_CHUNKS) -> Schedule:
    """As `build_schedule`, without the check."""
    owners = stage_owners(name, ranks, chunks)
    _check_count("micro-batches", micro_batches)
    recipe, paired, lists = _find(name), set(), []
    for rank in range(ranks):
        actions: list[Action] = []
        for item in recipe(rank, ranks, micro_batches, chunks):
            if isinstance(item, _Pair):
                paired.add(item[0])
                actions += item
            else:
                actions.append(_as_action(name, item))
        lists.append(tuple(actions))
    return Schedule(name, owners, tuple(lists), micro_batches, frozenset(paired))


class _Pair(tuple):
    """A forward and a backward that the schedule issues together."""


def _as_action(name: str, item: Any) -> Action:
    if type(item) is Action and type(item[1]) is type(item[2]) is int:
        return item
    try:
        kind, stage, micro_batch = item
        return Action(kind, operator.index(stage), operator.index(micro_batch))
    except (TypeError, ValueError):
        raise ConfigError(
            f"The schedule {name} gave {item!r} in place of an Action(kind, stage, micro_batch)."
        ) from None


def _check_count(what: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"The number of {what} must be a whole number of at least 1, not {value!r}.")


def _find(name: str) -> _Recipe:
    if not isinstance(name, str) or (name not in _recipes and "." not in name):
        raise ConfigError(
            f"Unknown pipeline schedule {name!r}. Use one of {', '.join(_recipes)}, "
            "or the dotted import path of your own."
        )
    if name in _recipes:
        return _recipes[name]
    try:
        recipe = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"The pipeline schedule {name!r} cannot be imported: {error}") from error
    if not callable(recipe):
        raise ConfigError(f"The pipeline schedule {name!r} must be a function, not {recipe!r}.")
    return recipe


def _alternate(forwards: list[Action], backwards: list[Action], lead: int) -> Iterator[Action]:
    """`lead` forwards, then a forward and a backward in turn, then the backwards that remain."""
    yield from forwards[:lead]
    steady = forwards[lead:]
    for pair in zip(steady, backwards, strict=False):
        yield from pair
    yield from backwards[len(steady) :]


def _all(kind: str, stage: int, micro_batches: int) -> list[Action]:
    return [Action(kind, stage, micro) for micro in range(micro_batches)]


@register_schedule("gpipe")
def _gpipe(rank: int, ranks: int, micro_batches: int, chunks: int) -> Iterable[Action]:
    return _all("F", rank, micro_batches) + _all("B", rank, micro_batches)


@register_schedule("1f1b")
def _one_f_one_b(rank: int, ranks: int, micro_batches: int, chunks: int) -> Iterable[Action]:
    return _alternate(_all("F", rank, micro_batches), _all("B", rank, micro_batches), ranks - 1 - rank)


@register_schedule("interleaved", owners=lambda ranks, chunks: list(range(ranks)) * chunks)
def _interleaved(rank: int, ranks: int, micro_batches: int, chunks: int) -> Iterable[Action]:
    # A group passes through all of a rank's chunks before the next begins. A group smaller than the
    # pipeline would leave it idle, so a remainder is spread over the groups.
    number = max(micro_batches // ranks, 1)
    edges = [-(-micro_batches * index // number) for index in range(number + 1)]
    groups = [range(a, b) for a, b in zip(edges, edges[1:], strict=False)]
    stages = range(rank, ranks * chunks, ranks)
    forwards = [Action("F", stage, micro) for group in groups for stage in stages for micro in group]
    backwards = [Action("B", stage, micro) for group in groups for stage in stages[::-1] for micro in group]
    return _alternate(forwards, backwards, (chunks - 1) * len(groups[0]) + 2 * (ranks - 1 - rank))


@register_schedule("zero_bubble")
def _zero_bubble(rank: int, ranks: int, micro_batches: int, chunks: int) -> Iterable[Action]:
    """ZB-H1: 1F1B in which rank r's weight gradients lag r micro-batches, to fill the wait at the end."""
    for action in _one_f_one_b(rank, ranks, micro_batches, chunks):
        if action.kind == "F" or rank == 0:  # nobody waits for rank 0's input gradients
            yield action
        else:
            yield Action("I", rank, action.micro_batch)
            if action.micro_batch >= rank:
                yield Action("W", rank, action.micro_batch - rank)
    if rank > 0:
        yield from _all("W", rank, micro_batches)[-rank:]


@register_schedule("dualpipev", owners=lambda ranks, chunks: [*range(ranks), *reversed(range(ranks))])
def _dualpipev(rank: int, ranks: int, micro_batches: int, chunks: int) -> Iterator[Action | _Pair]:
    """DeepSeek's eight phases, over a stage on the way down the ranks and a stage on the way back up."""
    if micro_batches < 2 * ranks:
        raise ConfigError(
            f"dualpipev on {ranks} pipeline rank(s) needs at least {2 * ranks} micro-batches per update, "
            f"not {micro_batches}. Raise train.num_accumulation_steps to {2 * ranks}, or use zero_bubble, "
            "which takes any number."
        )
    down, up = rank, 2 * ranks - 1 - rank
    below, above = ranks - 1 - rank, rank + 1  # ranks further down the V, and the rest
    forwards, backwards = {down: count(), up: count()}, {down: count(), up: count()}
    deferred: list[Action] = []

    def forward(stage: int) -> Action:
        return Action("F", stage, next(forwards[stage]))

    def backward(stage: int, split: bool = False) -> Action:
        micro = next(backwards[stage])
        if split:
            deferred.append(Action("W", stage, micro))
        return Action("I" if split else "B", stage, micro)

    for _ in range(2 * below):
        yield forward(down)
    for _ in range(above):
        yield from (forward(down), forward(up))
    for _ in range(below):
        yield from (backward(up, split=True), deferred.pop(0), forward(up))
    for repeat in range(micro_batches - 2 * ranks + above):
        if repeat == 0 and below == 0:  # at the turn, this forward need not wait for the gradient
            yield from (forward(down), backward(up))
        else:
            yield _Pair((forward(down), backward(up)))
        yield _Pair((forward(up), backward(down)))
    for _ in range(below):
        yield backward(up)
        yield _Pair((forward(up), backward(down)))
    for index in range(2 * above):
        yield backward(down if index % 2 else up, split=index >= above)
    for _ in range(below):
        yield from (deferred.pop(0), backward(down, split=True))
    yield from deferred
