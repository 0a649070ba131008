"""Where the tensors lie in a file that `torch.save` wrote, found without PyTorch and without running its code.

Such a file has a pickle of the state dict, in which each tensor is a view of a named block of bytes, its storage.
Since PyTorch 1.6 the pickle and the storages are the uncompressed members of a zip archive. Before that, the
storages followed a few pickles in one stream.
"""

import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

from libai.checkpoint.manifest import DTYPES
from libai.errors import HubError
from libai.utils.pickles import RefusedPickleError, load_restricted

_STORAGES = dict(
    Double="F64", Float="F32", Half="F16", BFloat16="BF16", Long="I64", Int="I32", Short="I16", Char="I8",
    Byte="U8", Bool="BOOL",
)  # fmt: skip
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C


class Location(NamedTuple):
    """A tensor in a file. `offset` and `strides` count bytes."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


class _Storage(NamedTuple):
    key: str
    dtype: str
    elements: int


class _View(NamedTuple):
    storage: Any
    first: Any
    shape: Any
    strides: Any


def locate_tensors(path: Path) -> dict[str, Location]:
    """Each tensor of the state dict in `path`, by name."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
            file.seek(0)
            state, spans = _read_archive(file) if is_zip else _read_stream(file)
        if not isinstance(state, dict):
            raise RefusedPickleError("holds no dict of tensors")
        size = path.stat().st_size
        return {name: _locate(name, view, spans, size) for name, view in dict.items(state)}
    except RefusedPickleError as error:
        fault = str(error)
    except (OSError, zipfile.BadZipFile, struct.error, KeyError, TypeError, ValueError) as error:
        fault = f"is not a whole file of `torch.save` ({type(error).__name__}: {error!s:.200})"
    raise HubError(
        f"{path} {fault}. It must hold a model's state dict, as `torch.save(model.state_dict(), ...)` writes. "
        "If it should, download it again; after `git clone`, run `git lfs pull`."
    )


def _unpickle(file: IO[bytes], storages: dict[str, _Storage]) -> Any:
    """The next pickle in `file`, with a `_View` for each tensor. The storages that it names join `storages`."""

    def storage(reference: Any) -> _Storage:
        _, dtype, key, _device, elements, *part_of_another = reference
        if dtype not in DTYPES or any(part_of_another):
            raise ValueError("it refers to an unknown kind of storage")
        return storages.setdefault(key, _Storage(key, dtype, elements))

    def view(storage: Any, first: Any, shape: Any, strides: Any, *autograd_state: Any) -> _View:
        return _View(storage, first, shape, strides)

    allowed = {
        "collections.OrderedDict": OrderedDict,
        "torch._utils._rebuild_tensor": view,
        "torch._utils._rebuild_tensor_v2": view,
        "torch._utils._rebuild_parameter": lambda tensor, *autograd_state: tensor,
        **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    }
    return load_restricted(file, allowed, storage)


def _read_archive(file: IO[bytes]) -> tuple[Any, dict[str, range]]:
    """The state dict, and the bytes of the file that each storage takes."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("its members are compressed")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("its numbers are big-endian")
        storages: dict[str, _Storage] = {}
        with archive.open(members["data.pkl"]) as pickled:
            state = _unpickle(pickled, storages)
    spans = {}
    for key in storages:
        # A member's data follows a header of 30 bytes, which ends with the lengths of two more fields.
        member = members[f"data/{key}"]
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[key] = range(start, start + member.file_size)
    return state, spans


def _read_stream(file: IO[bytes]) -> tuple[Any, dict[str, range]]:
    storages: dict[str, _Storage] = {}
    if _unpickle(file, {}) != _STREAM_MAGIC:
        raise RefusedPickleError("is a pickle that `torch.save` did not write")
    _version, _machine, state, keys = (_unpickle(file, storages) for _ in range(4))
    spans, start = {}, file.tell()
    for key in keys:
        start += 8  # each storage begins with its number of elements
        spans[key] = range(start, start + storages[key].elements * DTYPES[storages[key].dtype].itemsize)
        start = spans[key].stop
    return state, spans


def _locate(name: Any, view: Any, spans: dict[str, range], file_size: int) -> Location:
    if not isinstance(name, str) or not isinstance(view, _View) or not isinstance(view.storage, _Storage):
        raise RefusedPickleError(f"has the entry {name!r:.80}, which is not a tensor")
    if not all(type(number) is int and number >= 0 for number in (view.first, *view.shape, *view.strides)):
        raise ValueError(f"{name} has sizes that are not whole numbers")
    span, itemsize = spans[view.storage.key], DTYPES[view.storage.dtype].itemsize
    last = view.first + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    if span.stop > file_size or (0 not in view.shape and (last + 1) * itemsize > len(span)):
        raise ValueError(f"{name} ends after its data does")
    strides = tuple(step * itemsize for step in view.strides)
    return Location(view.storage.dtype, tuple(view.shape), span.start + view.first * itemsize, strides)
