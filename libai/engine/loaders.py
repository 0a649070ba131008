"""Hand the trainer's batch sizes, seed and tokenizer to a config's lazy loaders."""

import copy
import logging
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from omegaconf import DictConfig

from libai.config import try_get_key
from libai.config.instantiate import instantiate_offering, resolve_target
from libai.config.names import parameters, takes_any_keyword
from libai.config.nodes import is_call, unresolved
from libai.data.build import needs_sample_count
from libai.errors import ConfigError

logger = logging.getLogger(__name__)
_COUNTS = "train_val_test_num_samples"


def _takes(node: Any, name: str) -> bool:
    return is_call(node) and name in parameters(resolve_target(node["_target_"]))


def build_loader(cfg: DictConfig, node: Any, key: str, tokenizer: Any, training: bool) -> Any:
    """Instantiate the loader at `key`, leaving the config as it was."""
    if not is_call(node):
        raise ConfigError(
            f"{key} is missing, or not a LazyCall of a loader builder such as build_nlp_train_loader."
        )
    node, train = copy.deepcopy(node), cfg.train
    datasets = node.get("dataset")
    datasets = datasets if isinstance(datasets, Sequence) else [datasets]
    for dataset in datasets:
        if not isinstance(dataset, MutableMapping):
            continue
        if training and "seed" in dataset:
            dataset["seed"] = train.seed
        if tokenizer is not None and is_call(dataset):
            _give_tokenizer(cfg, dataset, key, tokenizer)
    if _takes(node, _COUNTS) and node.get(_COUNTS) is None:
        node[_COUNTS] = _sample_counts(train) if any(map(needs_sample_count, datasets)) else None
    offered = dict(test_batch_size=train.test_micro_batch_size, seed=train.seed)
    if training:
        offered.update(
            train_batch_size=train.train_micro_batch_size, global_batch_size=train.global_batch_size
        )
    given = {name: value for name, value in offered.items() if _takes(node, name)}
    for name, value in given.items():
        if node.get(name) not in (None, value):
            logger.warning("%s.%s=%s gives way to the run's own value, %s.", key, name, node[name], value)
    # A test set's `name` is for its results, and no builder needs to know of it.
    results_name = None if training or _takes(node, "name") else node.pop("name", None)
    loader = instantiate_offering(node, offered, _recursive_=False, **given)
    if results_name is not None:
        loader.name = str(results_name)
    return loader


def _give_tokenizer(cfg: DictConfig, dataset: Any, key: str, tokenizer: Any) -> None:
    """The run's tokenizer replaces a data set's own, since the model's vocabulary is sized and saved by it."""
    if "tokenizer" not in dataset and not _reaches_constructor(
        resolve_target(dataset["_target_"]), "tokenizer"
    ):
        return
    if (own := dataset.get("tokenizer")) is not None and own is not tokenizer:
        if try_get_key(cfg, "tokenization.keep_dataset_tokenizers"):
            return
        if unresolved(own) != unresolved(try_get_key(cfg, "tokenization.tokenizer")):
            logger.warning(
                "A data set in %s has a tokenizer of its own, which gives way to tokenization.tokenizer. To keep "
                "it, set tokenization.keep_dataset_tokenizers=True.",
                key,
            )
        del dataset["tokenizer"]  # or omegaconf would try to merge the tokenizer into the lazy call
    dataset["tokenizer"] = tokenizer


def _reaches_constructor(target: Any, name: str) -> bool:
    """Whether `target` takes the keyword, or passes `**kwargs` up to a base class that does."""
    for owner in target.__mro__ if isinstance(target, type) else [target]:
        if name in parameters(owner):
            return True
        if not takes_any_keyword(owner):
            break
    return False


def _sample_counts(train: Any) -> list[int | None]:
    """How many samples the run will read of each part. A length in epochs leaves the first number open."""
    evaluated = int(train.evaluation.eval_iter * train.test_micro_batch_size)
    trained = max((train.train_iter or 0) * train.global_batch_size, train.train_samples or 0)
    return [int(trained) or None, evaluated, evaluated]


def test_nodes(cfg: DictConfig) -> Iterator[tuple[str, Any]]:
    """The keys and lazy loaders of `dataloader.test`, without those whose token files were left unset."""
    nodes = cfg.dataloader.get("test") or []
    for index, node in enumerate([nodes] if isinstance(nodes, Mapping) else nodes):
        key, prefix = f"dataloader.test.{index}", "dataset.indexed_dataset.data_prefix"
        if is_call(node) and try_get_key(node, prefix, default="") is None:
            logger.info("%s is left out, because %s.dataset.data_prefix is not set.", key, key)
        else:
            yield key, node


def named(loaders: Sequence[Any]) -> dict[str, Any]:
    """Loaders by their own name or else their data set's class, numbered where names repeat."""
    names = [
        getattr(loader, "name", None) or type(getattr(loader, "dataset", loader)).__name__
        for loader in loaders
    ]
    return {
        name if names.count(name) == 1 else f"{name}_{names[:index].count(name)}": loader
        for index, (name, loader) in enumerate(zip(names, loaders, strict=True))
    }


def label_names(source: Any) -> list[str] | None:
    """The classes of a loader's data set, also through splits and mixtures whose parts agree on them."""
    if (names := getattr(source, "label_names", None)) is not None:
        return [str(name) for name in names]
    parts = [source.dataset] if hasattr(source, "dataset") else getattr(source, "datasets", ())
    found = [label_names(part) for part in parts] if isinstance(parts, list | tuple) else []
    return found[0] if found and found.count(found[0]) == len(found) else None
