"""The original LiBai's checkpoints, which OneFlow 0.9.0's `flow.save` wrote, described as a manifest of ours.

Such a folder holds a pickle of the state dict, in which each tensor is only the name of a subfolder. That
subfolder has the raw values in `out`, and their shape and type in `meta`. With a manifest for these files, the
ordinary reader loads them, and each rank reads only the slices that it holds.
"""

import io
import os
import re
from collections import OrderedDict
from typing import Any

from libai.checkpoint import boxes
from libai.checkpoint.manifest import DTYPES, MAX_AXES, Chunk, Entry, Manifest
from libai.checkpoint.store import LocalStore, Store
from libai.checkpoint.weights import unwrapped
from libai.errors import CheckpointError
from libai.utils.pickles import RefusedPickleError, load_restricted

PICKLE = "pickled_data"
_MAX_PICKLE_BYTES = 64 << 20
_CHUNK_BYTES = 32 << 20
_DTYPES = dict(
    kFloat="F32", kFloat16="F16", kDouble="F64", kInt8="I8", kUInt8="U8", kInt32="I32", kInt64="I64", kBool="BOOL"
)  # fmt: skip
_META = re.compile(r"\s*shape\s*\{((?:\s*dim:\s*\d{1,18}\b)*)\s*\}\s*data_type:\s*(\w+)\s*")
_SUBFOLDER = re.compile(r"\w[\w.-]*")


def weights_folder(store: Store) -> str | None:
    """Where in `store` the original's weights lie, as a prefix of file names; None if there are none.

    Users name either a whole checkpoint or its `model` subfolder.
    """
    return next((folder for folder in ("model/", "") if PICKLE in store.list(folder.rstrip("/"))), None)


def describe(store: Store, folder: str) -> Manifest:
    """A manifest with the weights that `flow.save` wrote into `folder`, and nothing else of the run."""
    weights = {name: folder + subfolder for name, subfolder in _subfolders(store, folder + PICKLE).items()}
    tensors = {key: _entry(store, key) for key in set(weights.values())}
    return Manifest(objects={"model": {"kind": "module", "weights": unwrapped(weights)}}, tensors=tensors)


def _subfolders(store: Store, pickle_name: str) -> dict[str, str]:
    """The subfolder of each tensor in the pickled state dict. Tied tensors share one."""

    class Tensor:  # a new class for each file, since a pickle can change the classes that it is given
        state: Any = None

        def __setstate__(self, state: Any) -> None:
            self.state = state

    where = store.show(pickle_name)
    allowed = {
        "collections.OrderedDict": OrderedDict,
        "oneflow.Tensor": Tensor,
        "oneflow.nn.Parameter": Tensor,
    }
    try:
        saved = load_restricted(io.BytesIO(_read(store, pickle_name, _MAX_PICKLE_BYTES)), allowed)
    except RefusedPickleError as error:
        raise CheckpointError(f"{where} {error}.") from None
    if not isinstance(saved, dict) or dict.get(saved, "protocol_version") != 1:
        raise CheckpointError(f"{where} is not in version 1 of `flow.save`'s format, which LiBai reads.")
    if not isinstance(state := dict.get(saved, "data"), dict):
        raise CheckpointError(f"{where} holds a {type(state).__name__}, and not a model's state dict.")
    subfolders = {}
    for name, value in dict.items(state):
        if not isinstance(name, str) or type(value) is not Tensor:
            raise CheckpointError(
                f"{where} is not a model's state dict: its entry {name!r:.80} is not a tensor. Name the "
                "checkpoint, or its `model` subfolder."
            )
        path = dict.get(value.state, "path") if isinstance(value.state, dict) else None
        if not isinstance(path, str) or not _SUBFOLDER.fullmatch(path):
            raise CheckpointError(
                f"{where} says that {name} is in {path!r:.200}, which is not a folder inside the checkpoint."
            )
        subfolders[name] = path
    return subfolders


def _entry(store: Store, subfolder: str) -> Entry:
    meta, data = f"{subfolder}/meta", f"{subfolder}/out"
    found = _META.fullmatch(_read(store, meta, 4096).decode("latin-1"))
    if found is None or len(shape := tuple(map(int, re.findall(r"\d+", found[1])))) > MAX_AXES:
        raise CheckpointError(f"{store.show(meta)} does not give a tensor's shape and data_type.")
    if found[2] not in _DTYPES:
        raise CheckpointError(
            f"{store.show(meta)} has the data_type {found[2]}, and LiBai reads {', '.join(_DTYPES)}."
        )
    entry = Entry(_DTYPES[found[2]], shape)
    _check_inside(store, data)
    if (size := store.list(subfolder).get("out")) != (wanted := entry.bytes_in(boxes.whole(shape))):
        state = "is missing" if size is None else f"has {size} bytes, not {wanted}"
        raise CheckpointError(f"{store.show(data)} {state}. Copy the checkpoint again.")
    offset = 0
    for box in boxes.split(boxes.whole(shape), _CHUNK_BYTES // DTYPES[entry.dtype].itemsize):
        entry.chunks.append(Chunk(box, data, offset, xxh3=None))
        offset += entry.bytes_in(box)
    return entry


def _read(store: Store, name: str, limit: int) -> bytes:
    _check_inside(store, name)
    if (data := store.read(name, limit)) is None:
        raise CheckpointError(f"{store.show(name)} is missing. Copy the checkpoint again.")
    return data


def _check_inside(store: Store, name: str) -> None:
    """A symbolic link in a downloaded checkpoint could otherwise load any file of the user's as weights."""
    if isinstance(store, LocalStore):
        root, path = os.path.realpath(store.root), os.path.realpath(store.path(name))
        if os.path.commonpath([root, path]) != root:
            raise CheckpointError(
                f"{store.show(name)} is a link to {path}, which is outside the checkpoint. If you trust it, "
                "copy the checkpoint with `cp -rL`."
            )
