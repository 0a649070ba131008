"""Read image files, and the MNIST and CIFAR file formats. Nothing is unpickled."""

from __future__ import annotations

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

IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow goes by content, and some of its other formats start outside programs.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP"
_CIFAR_PIXELS = 3 * 32 * 32


def read_image(path: str, mode: str) -> Image.Image:
    """The image as a viewer shows it: upright, and with white behind what is transparent."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # convert() would clip it to 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {path}: {error}. Save it again or remove it.") from None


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
