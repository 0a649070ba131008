"""Files of weights in transformers' layout: reading slices, and writing safetensors in parts of bounded size."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from libai.checkpoint.manifest import DTYPES
from libai.errors import HubError
from libai.hub.files import WEIGHTS, WEIGHTS_INDEX
from libai.hub.torch_files import locate_tensors

PART_BYTES = 2 << 30


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path

    def read(self, box: tuple[slice, ...], transposed: bool = False) -> np.ndarray:
        """One part of the tensor, or of its transpose. Only that part is read from the file."""
        with safetensors.safe_open(self.path, "numpy") as file:
            part = file.get_slice(self.name)[box[::-1] if transposed else box]
        return part.T if transposed else part


@dataclass(frozen=True)
class TorchTensor(StoredTensor):
    """A tensor in a file of `torch.save`. `offset` and `strides` count bytes."""

    offset: int
    strides: tuple[int, ...]

    def read(self, box: tuple[slice, ...], transposed: bool = False) -> np.ndarray:
        whole: Any = np.ndarray(
            self.shape, DTYPES[self.dtype], np.memmap(self.path, mode="r"), self.offset, self.strides
        )
        return np.array((whole.T if transposed else whole)[box], order="C")


def look_alike(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two tensors agree in a few dozen rows, as a copy does and a separately trained one does not."""
    if (
        (first.dtype, first.shape) != (second.dtype, second.shape)
        or first.dtype not in DTYPES
        or not first.shape
    ):
        return False
    rows = (slice(None, None, first.shape[0] // 32 + 1),)
    return first.read(rows).tobytes() == second.read(rows).tobytes()


def list_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """The tensors of some files by name. A file that does not end in .safetensors is one of `torch.save`."""
    found: dict[str, StoredTensor] = {}
    for path in paths:
        for tensor in _in_safetensors(path) if path.suffix == ".safetensors" else _in_torch_file(path):
            if tensor.name in found:
                raise HubError(f"{tensor.name} is in both {found[tensor.name].path} and {path}.")
            found[tensor.name] = tensor
    return found


def _in_safetensors(path: Path) -> Iterator[StoredTensor]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise HubError(
            f"{path} is not a whole safetensors file ({error}). Download it again; after `git clone`, "
            "run `git lfs pull`."
        ) from None
    for name, entry in slices.items():
        yield StoredTensor(name, entry.get_dtype(), tuple(entry.get_shape()), path)


def _in_torch_file(path: Path) -> Iterator[StoredTensor]:
    for name, place in locate_tensors(path).items():
        yield TorchTensor(name, place.dtype, place.shape, path, place.offset, place.strides)


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, np.ndarray]], part_bytes: int = PART_BYTES
) -> None:
    """Write one file, or several and their index. Only one file's tensors are in memory at a time."""
    parts: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = written = 0

    def flush() -> None:
        try:
            safetensors.numpy.save_file(held, folder / f"part{len(parts)}", metadata={"format": "pt"})
        except safetensors.SafetensorError as error:  # which is how the library reports a full disk
            raise OSError(error) from None
        parts.append(list(held))
        held.clear()

    for name, values in tensors:
        if held and total - written + values.nbytes > part_bytes:
            flush()
            written = total
        held[name] = np.ascontiguousarray(values)
        total += values.nbytes
    flush()

    files = [f"model-{n + 1:05d}-of-{len(parts):05d}.safetensors" for n in range(len(parts))]
    for n, file in enumerate(files if len(parts) > 1 else [WEIGHTS]):
        # The library makes a private file, which the folder's other readers could not open.
        (folder / f"part{n}").rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if len(parts) > 1:
        table = {name: file for file, names in zip(files, parts, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": table}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
