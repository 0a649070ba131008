"""A LiBai model as a folder that transformers loads."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from libai import parallel
from libai.errors import HubError, LibaiError, ModelError
from libai.hub.architectures import ARCHITECTURES
from libai.hub.export_check import check_export
from libai.hub.files import CONFIG, ModelFiles
from libai.hub.mapping import Architecture, Head, Link, Settings
from libai.hub.recipe import read_recipe
from libai.hub.tensors import write_tensors
from libai.runtime import flow, nn

GENERATION = "generation_config.json"
_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike,
    tokenizer: Any = None,
    label_names: Sequence[str] | None = None,
) -> str:
    """Write a model in float32 to a new or empty folder, and return transformers' class for it.

    Every rank calls this, under any layout, and rank 0 writes. The folder appears whole or not at all, and only
    after the model that its files describe has given the outputs of `model` on random inputs.
    """
    architecture, head, config, links = describe(model)
    state = architecture.without_constants(model.state_dict())
    config = {**_token_ids(model, tokenizer, architecture), **config}
    if head.classifier:
        count = state[f"{head.classifier[0]}.weight"].shape[0]
        config |= _labels(label_names or getattr(model, "label_names", None), count)
    elif label_names:
        raise HubError(f"{type(model).__name__} is not a classifier, so it has no use for label names.")

    tensors = _their_tensors(state, links, architecture.zero_biases)
    with contextlib.ExitStack() as cleanup:
        draft = Path()

        def write_draft() -> Settings:
            nonlocal draft
            with _naming(folder):
                draft = cleanup.enter_context(_draft_of(Path(folder)))
                _write(draft, config, tensors, tokenizer, getattr(model, "pretrained", None))
            return _read_back(draft, head, type(model).__name__)

        def exchange_tensors() -> Settings:
            try:
                return write_draft() if parallel.is_main_process() else {}
            finally:
                if parallel.get_world_size() > 1:
                    for _ in tensors:  # also after a failure, as the other ranks go on sending
                        pass

        def publish() -> None:
            with _naming(folder):
                draft.rename(Path(folder).resolve())

        settings = parallel.on_each_rank(exchange_tensors)[0]
        check_export(model, head.ours, settings, links, architecture.zero_biases)
        parallel.on_main(publish)
    return config["architectures"][0]


def describe(model: nn.Module) -> tuple[Architecture, Head, dict[str, Any], dict[str, Link]]:
    """The first architecture that expresses `model`, with its head, its config.json and each tensor's link."""
    name, objections = type(model).__name__, []
    for architecture, head in _candidates(model):
        if type(model).forward is not head.ours.forward:
            raise HubError(f"Cannot export {name}: it has its own forward, which transformers would not run.")
        try:
            return architecture, head, *_express(model, architecture, head)
        except HubError as error:
            objections.append(f"{architecture.model_type} cannot have {error}")
    if objections:
        raise HubError(f"Cannot export this {name}, because in transformers {'; '.join(objections)}.")
    known = sorted({head.ours.__name__ for each in ARCHITECTURES.values() for head in each.heads})
    raise HubError(
        f"Cannot export {name}, as transformers has no such model. These export: {', '.join(known)}. "
        "To add a class, call libai.hub.register_architecture."
    )


def _candidates(model: nn.Module) -> list[tuple[Architecture, Head]]:
    """The architectures of the model's nearest registered class. The one that it was loaded from comes first."""
    found = [(each, head) for each in ARCHITECTURES.values() if (head := each.head_of(type(model)))]
    nearest = min((head.ours for _, head in found), key=type(model).__mro__.index, default=None)
    origin = getattr(model, "pretrained", None)
    loaded_from = origin.files.json(CONFIG).get("model_type") if origin else None
    found = [(architecture, head) for architecture, head in found if head.ours is nearest]
    return sorted(found, key=lambda pair: pair[0].model_type != loaded_from)


def _express(model: nn.Module, architecture: Architecture, head: Head) -> tuple[dict, dict[str, Link]]:
    body = getattr(model, head.body) if head.body else model
    if not isinstance(getattr(body, "settings", None), Mapping):
        raise ModelError(
            f"Export writes config.json from {type(body).__name__}.settings, which is missing. "
            "Keep the cfg that the model was built from there, as a dict."
        )
    settings = dict(body.settings)
    needed = {**architecture.settings, **head.settings}
    if other := [
        f"{key}={settings[key]!r}" for key in needed if settings.get(key, needed[key]) != needed[key]
    ]:
        raise HubError(", ".join(other))
    if head.classifier and isinstance(rate := getattr(getattr(model, "dropout", None), "p", None), float):
        settings = {**settings, "classifier_dropout": rate}
    config = {option.theirs: option.write(settings) for option in reversed(architecture.options)}
    config |= {**architecture.write(settings), **head.config}
    if head.classifier and (problem_type := getattr(model, "problem_type", None)):
        config["problem_type"] = problem_type

    links = architecture.tensor_links(head, settings, "" if head.bare else architecture.prefix)
    state = architecture.without_constants(model.state_dict())
    if extra := [name for name in state if name not in links]:
        raise HubError(f"the tensors {', '.join(extra[:5])}")
    in_head = [links[name] for name in state if name.rpartition(".")[0] in {link.ours for link in head.links}]
    theirs = next(name for name in head.theirs if all(name in link.only_in for link in in_head))
    return dict(
        architectures=[theirs], model_type=architecture.model_type, torch_dtype="float32", **config
    ), links


def _token_ids(model: nn.Module, tokenizer: Any, architecture: Architecture) -> dict[str, Any]:
    """Written even if None, or transformers would assume those of the published model."""
    origin = getattr(model, "pretrained", None)
    earlier = origin.files.json(CONFIG) if origin else {}
    ids = {
        key: earlier.get(key) if (own := getattr(tokenizer, key, None)) is None else own for key in _TOKENS
    }
    if ids["eos_token_id"] is None:
        ids["eos_token_id"] = getattr(tokenizer, "eod_token_id", None)
    if architecture.model_type == "t5":
        start = (earlier.get("decoder_start_token_id"), ids["bos_token_id"], ids["pad_token_id"], 0)
        ids["decoder_start_token_id"] = next(each for each in start if each is not None)
    return ids


def _labels(names: Sequence[str] | None, count: int) -> dict[str, Any]:
    names = [f"LABEL_{index}" for index in range(count)] if names is None else [str(name) for name in names]
    if len(names) != count:
        raise HubError(f"The classifier has {count} outputs, but there are {len(names)} label names.")
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def _their_tensors(
    state: Mapping[str, flow.Tensor], links: Mapping[str, Link], zero_biases: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """On rank 0, each of their tensors. The other ranks send their shards, and yield nothing."""
    for name, tensor in state.items():
        values = parallel.tton(tensor.detach().to(flow.float32), ranks=[0])
        if parallel.is_main_process():
            yield from _unfused(links[name], values)
            bias = name.rpartition(".")[0] + ".bias"
            if zero_biases and bias not in state and not links[name].rows:
                yield from _unfused(links[bias], np.zeros(len(values), np.float32))


def _unfused(link: Link, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if link.leading_axis:
        yield link.names[0], values[0]
        return
    parts = {name: np.empty(link.their_shape(values.shape), np.float32) for name in link.names}
    for name, ours, theirs, count in link.pieces(len(values)):
        (parts[name].T if link.transposed else parts[name])[theirs : theirs + count] = values[
            ours : ours + count
        ]
    yield from parts.items()


def _generation(origin: Any, config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The source's generation_config.json, if it has one, made to stop at this run's end token too."""
    if not origin or not origin.files.find(GENERATION):
        return {}
    settings, own = origin.files.json(GENERATION), config["eos_token_id"]
    ends = ends if isinstance(ends := settings.get("eos_token_id", []), list) else [ends]
    if isinstance(own, int) and own not in ends:
        settings["eos_token_id"] = [own, *(end for end in ends if end is not None)]
    return {GENERATION: settings}


def check_destination(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise HubError(f"{folder} exists and is not an empty folder. Remove it, or export to another.")


@contextlib.contextmanager
def _naming(folder: str | os.PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HubError(f"Cannot write {folder}: {error}.") from None


@contextlib.contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """A hidden folder beside `folder`, which is removed at the end unless it has been renamed."""
    check_destination(folder)
    parent = folder.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=parent) as scratch:
        (draft := Path(scratch, "model")).mkdir()
        yield draft


def _write(
    draft: Path,
    config: dict[str, Any],
    tensors: Iterator[tuple[str, np.ndarray]],
    tokenizer: Any,
    origin: Any,
) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(draft)
    for name, content in {CONFIG: config, **_generation(origin, config)}.items():
        text = json.dumps(dict(sorted(content.items())), indent=2)
        (draft / name).write_text(text + "\n", encoding="utf-8")
    write_tensors(draft, tensors)


def _read_back(draft: Path, head: Head, name: str) -> Settings:
    """The settings that `load_pretrained` would take from the written files."""
    try:
        return read_recipe(ModelFiles(draft), head.ours, {}).settings
    except LibaiError as error:
        raise HubError(f"Cannot export this {name}, because the files would not load: {error}") from None
