"""Match classes by name between a model and its data sets, so that a class has one number everywhere.

A model knows its classes through `model.label_names`, which pretrained weights and checkpoints set. A data set
states its own in `label_names`, and can follow another order if it has the method `renumber_classes`.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from libai.data.labels import label_key
from libai.errors import DataError

logger = logging.getLogger(__name__)


class NamedClasses:
    """For a data set whose `labels` array holds places in its `label_names`."""

    labels: np.ndarray
    label_names: list[str] | None = None

    def renumber_classes(self, numbers: Sequence[int], label_names: Sequence[str]) -> None:
        """Give class i the number `numbers[i]`, which is its place in the new `label_names`."""
        self.labels, self.label_names = np.array(numbers, np.int64)[self.labels], list(label_names)


def match_classes(model: Any, train_loader: Any, test_loaders: Sequence[Any]) -> None:
    """Number the classes of all data sets as the model does, or as the training set does if the model is new.

    Call this once the weights are loaded, and before the first batch. `train_loader` may be None.
    """
    training = list(_named_datasets(train_loader))
    testing = [dataset for loader in test_loaders for dataset in _named_datasets(loader)]
    if not training and not testing:
        return
    fullest = max(training or testing, key=lambda dataset: len(_names_of(dataset)))
    names, owner = _names_of_model(model, len(_names_of(fullest))), "the model"
    if training:
        names, owner = _names_after_training(names, fullest), "the training set"
        with contextlib.suppress(AttributeError):  # A model may state its classes in a read-only property.
            model.label_names = names
    for dataset in training + testing if names else ():
        _follow(dataset, names, owner)


def _names_of(dataset: Any) -> list[str]:
    names = getattr(dataset, "label_names", None)
    if names is None and isinstance(getattr(dataset, "classes", None), list):  # as flowvision calls them
        names = dataset.classes
    return [] if names is None else [str(name) for name in names]


def _named_datasets(source: Any) -> Iterator[Any]:
    """The data sets that name their classes, through loaders, splits and mixtures."""
    if _names_of(source):
        yield source
        return
    parts = [source.dataset] if hasattr(source, "dataset") else getattr(source, "datasets", ())
    for part in parts if isinstance(parts, list | tuple) else ():
        yield from _named_datasets(part)


def _names_of_model(model: Any, count: int) -> list[str]:
    """The model's own names, or else those of a classifier inside it that has `count` classes."""
    for module in model.modules():
        names = [str(name) for name in getattr(module, "label_names", None) or ()]
        unnamed = names == [f"LABEL_{number}" for number in range(len(names))]  # transformers' default
        if not unnamed and (module is model or len(names) == count):
            return names
    return []


def _places(own: list[str], names: list[str]) -> list[int | None]:
    """Where each of `own` stands in `names`. An exact match wins over one that differs in case or spacing."""
    exact = {name: number for number, name in enumerate(names)}
    taken = set(own)
    loose = {label_key(name): number for number, name in enumerate(names) if name not in taken}
    return [
        number if names[number : number + 1] == [name] else exact.get(name, loose.get(label_key(name)))
        for number, name in enumerate(own)
    ]


def _names_after_training(known: list[str], dataset: Any) -> list[str]:
    """The model's classes under the training set's names. A new class takes an output that the set leaves idle."""
    own = _names_of(dataset)
    if len(known) < len(own):
        return own
    places = _places(own, known)
    idle = (number for number in range(len(known)) if number not in places)
    names, reused = list(known), []
    for name, place in zip(own, places, strict=True):
        if place is None:
            reused.append(f"{name!r} for {known[place := next(idle)]!r}")
        names[place] = name
    if reused:
        logger.warning(
            "%s has classes that the model's head was not trained on. They take over its other outputs: %s. "
            "Where two names mean the same class, give the data set the model's name for it.",
            _described(dataset),
            ", ".join(reused[:10]) + ", ..." * (len(reused) > 10),
        )
    return names


def _follow(dataset: Any, names: list[str], owner: str) -> None:
    own = _names_of(dataset)
    places = _places(own, names)
    both = f"{_described(dataset)} has the classes {own[:20]}, and {owner} has {names[:20]}"
    if set(places) == {None} and len(own) <= len(names):
        logger.warning("%s. No name is in both, so the classes are paired in this order.", both)
        return
    if None in places:
        raise DataError(
            f"{both}, without {own[places.index(None)]!r}. Rename that class, remove it, or give every data set "
            "the same label_names."
        )
    moves = places != list(range(len(own)))
    if hasattr(dataset, "renumber_classes"):
        if own != names:
            dataset.renumber_classes(places, names)
    elif moves:
        raise DataError(
            f"{both}, so their numbers differ. Number the data set's classes in the second order."
        )
    if moves:
        logger.info("%s. The data set now numbers them in the second order.", both)


def _described(dataset: Any) -> str:
    place = getattr(dataset, "path", None) or getattr(dataset, "root", None)
    return type(dataset).__name__ + (f" of {place}" if place else "")
