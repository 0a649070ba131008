"""Read image files, and the MNIST and CIFAR file formats. Nothing is unpickled."""

from __future__ import annotations

import functools
import gzip
import io
import math
import pickletools
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from libai.errors import DataError

# Pillow hands EPS to an outside program, IPTC may wrap an EPS file, and the others are only recognised, not read.
_NOT_READ = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # TIFF's tags
_CIFAR_PIXELS = 3 * 32 * 32


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_READ]


@functools.cache
def image_suffixes() -> set[str]:
    """The file endings of the formats that `read_image` reads."""
    formats = {*_formats(), "MPO"}  # MPO is opened as JPEG
    return {suffix for suffix, name in Image.registered_extensions().items() if name in formats}


def read_image(path: str, mode: str) -> Image.Image:
    """The image as a viewer shows it: upright, in 8 bits, and with white behind what is transparent."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is stored on its side.
        with open(path, "rb") as stream, Image.open(stream, formats=_formats()) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):
                image = _in_8_bits(image, file)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        # Grey is always made from RGB, since Pillow has other rules for some modes and none for LAB.
        return image if image.mode == mode else image.convert("RGB").convert(mode)
    except Image.UnidentifiedImageError:
        problem = "it is in no format that Pillow reads"
    except (OSError, ValueError, SyntaxError, NotImplementedError, Image.DecompressionBombError) as error:
        problem = str(error)
    raise DataError(f"Cannot read the image {path}: {problem}. Save it again or remove it.")


def _in_8_bits(image: Image.Image, file: Image.Image) -> Image.Image:
    """Deep grey pixels, scaled. Pillow's own `convert` would clip them at 255."""
    values, tags = np.asarray(image), getattr(file, "tag_v2", {})
    if image.mode == "F":
        if not np.all((values >= 0) & (values <= 1)):
            raise ValueError("its 32-bit pixels lie outside 0 to 1, so they have no fixed range")
        grey = np.rint(values * 255).astype(np.uint8)
    elif image.mode == "I" and file.format not in ("PPM", "PNG"):  # those two hold 16 bits at most
        raise ValueError("its signed or 32-bit pixels have no fixed range")
    else:
        grey = (values >> (tags.get(_BITS_PER_SAMPLE, [16])[0] - 8)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def find_file(root: Path, names: Sequence[str]) -> Path | None:
    """The file with the first of `names`, in `root` or else up to two folders below it."""
    for depth in range(3):
        found = [path for name in names for path in root.glob("*/" * depth + name) if path.is_file()]
        if len(folders := sorted({str(path.parent) for path in found})) > 1:
            raise DataError(f"{found[0].name} is in each of {', '.join(folders)}. Set root to one of them.")
        if found:
            return found[0]
    return None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of bytes in MNIST's idx format, which may be gzipped whatever its name."""
    content = _read(path)
    stream: Any = io.BytesIO(content)
    if content.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    try:
        header = stream.read(4 + 4 * dimensions)
        if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
            raise DataError(f"{path} is not an idx file of bytes in {dimensions} dimensions. Fetch it again.")
        shape = tuple(np.frombuffer(header, ">u4", offset=4).tolist())
        data = bytearray()
        # In pieces, so that a damaged header cannot ask for all the memory.
        while len(data) <= math.prod(shape) and (piece := stream.read(1 << 24)):
            data += piece
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot unpack {path}: {error}. Fetch it again.") from None
    if len(data) != math.prod(shape):
        raise DataError(f"The size of {path} does not fit its header's shape {shape}. Fetch it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def read_cifar(path: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Images [N, 32, 32, 3] and labels of one file of CIFAR-10 or CIFAR-100, binary or "python version"."""
    content = _read(path)
    if path.suffix == ".bin":
        size = _CIFAR_PIXELS + (1 if classes == 10 else 2)  # CIFAR-100 has the coarse label first
        if not content or len(content) % size:
            raise DataError(f"{path} does not consist of records of {size} bytes. Fetch it again.")
        records = np.frombuffer(content, np.uint8).reshape(-1, size)
        pixels, labels = records[:, -_CIFAR_PIXELS:], records[:, -_CIFAR_PIXELS - 1]
    else:
        pixels, labels = _scan_pickle(path, content, "labels" if classes == 10 else "fine_labels")
    if (bad := np.flatnonzero((labels < 0) | (labels >= classes))).size:
        raise DataError(
            f"{path}, record {bad[0] + 1}: the label {labels[bad[0]]} is no class of CIFAR-{classes}."
        )
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _scan_pickle(path: Path, content: bytes, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Pick the literals out of a pickle without running it.

    The labels are the integers after their key. The pixels are the longest string, which NumPy writes after
    a flag for Fortran order.
    """
    pixels, labels, last, flag, order = b"", [], b"", None, None
    try:
        for opcode, value, _ in pickletools.genops(content):
            if opcode.name in ("NEWTRUE", "NEWFALSE"):
                flag = "F" if opcode.name == "NEWTRUE" else "C"
            elif isinstance(value, str | bytes):
                last = value.encode("latin-1") if isinstance(value, str) else value
                if len(last) > len(pixels):
                    pixels, order = last, flag
            elif opcode.name.startswith("BININT") and last == key.encode():
                labels.append(value)
    except ValueError:
        labels = []
    if not labels or order is None or len(pixels) != len(labels) * _CIFAR_PIXELS:
        raise DataError(
            f"{path} is not laid out as CIFAR's own files are, and LiBai never unpickles a file. Use the "
            "binary version from https://www.cs.toronto.edu/~kriz/cifar.html."
        )
    flat = np.frombuffer(pixels, np.uint8)
    return flat.reshape(len(labels), -1) if order == "C" else flat.reshape(-1, len(labels)).T, np.array(
        labels
    )
