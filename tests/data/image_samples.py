"""Small image data sets, written in the formats' own layouts."""

import gzip
import struct

import numpy as np
from PIL import Image


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


def write_mnist(folder, size=16):
    """Noisy images whose class is their bright row. Returns the pixels and labels, the same in both splits."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.arange(size) % 10
    pixels = np.random.default_rng(0).integers(100, size=(size, 28, 28))
    pixels[np.arange(size), 2 * labels + 4] = 255
    for split in "train", "t10k":
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(pixels)))
        (folder / f"{split}-labels.idx1-ubyte").write_bytes(idx(labels))
    return pixels, labels


def write_tree(root, colours=("blue", "lime", "red"), count=2):
    for colour in colours:
        (root / colour).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (40 + number, 30), colour).save(root / colour / f"{number}.png")
