"""Labelled images: a folder for each class, or the files of MNIST and CIFAR."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from libai.data.classes import NamedClasses
from libai.data.image_files import find_file, image_suffixes, read_cifar, read_idx, read_image
from libai.data.odd_labels import odd_labels
from libai.data.structures import Instance, instance_from_arrays
from libai.data.transforms import draws_nothing, to_array
from libai.errors import ConfigError, DataError
from libai.runtime import flow
from libai.utils.text_files import PathLike

logger = logging.getLogger(__name__)

Transform = Callable[[Image.Image], Any] | None
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def _folder(root: PathLike) -> Path:
    if not isinstance(root, str | os.PathLike):
        raise ConfigError(f"root={root!r} must name a folder of images.")
    folder = Path(os.path.expanduser(root))
    if not folder.is_dir():
        raise DataError(
            f"There is no folder {folder.absolute()}. Set the data set's root to where the images are."
        )
    return folder


class _Images(NamedClasses, flow.utils.data.Dataset):
    """Samples of `images`, float [channels, height, width], and `labels`. `transform` gets a Pillow image."""

    def __init__(self, root: PathLike, transform: Transform) -> None:
        if transform is not None and not callable(transform):
            raise ConfigError(
                f"transform={transform!r} cannot be called. Join several with transforms.Compose."
            )
        self.root, self.transform = _folder(root), transform

    def _image(self, index: int) -> Image.Image:
        raise NotImplementedError

    @property
    def deterministic(self) -> bool:
        return draws_nothing(self.transform)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Instance:
        image = self._image(index)
        pixels = to_array(image if self.transform is None else self.transform(image))
        label = np.array(self.labels[index], np.int64)
        return instance_from_arrays({"images": np.ascontiguousarray(pixels)}, {"labels": label})


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)


def _files(folder: PathLike) -> Iterator[str]:
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif entry.is_symlink() and Path(folder).resolve().is_relative_to(Path(entry.path).resolve()):
            raise DataError(f"{entry.path} links to a folder that holds it. Remove the link.")
        else:
            yield from _files(entry.path)


def _is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in image_suffixes()


def folder_label_names(root: PathLike) -> list[str]:
    """The classes of a tree of images: its folders, in sorted order."""
    return [entry.name for entry in _entries(_folder(root)) if entry.is_dir()]


class ImageFolderDataset(_Images):
    """The images under `root/<class>/`. A class's number is its place in `label_names`, by default sorted.

    `mode` is "RGB", or "L" for one channel.
    """

    def __init__(
        self,
        root: PathLike,
        transform: Transform = None,
        label_names: Iterable[str] | None = None,
        mode: str = "RGB",
    ) -> None:
        super().__init__(root, transform)
        if mode not in ("RGB", "L"):
            raise ConfigError(f"mode={mode!r} must be 'RGB', or 'L' for one channel.")
        self.mode, present = mode, folder_label_names(self.root)
        self.label_names = present if label_names is None else [str(name) for name in label_names]
        loose = [entry.path for entry in _entries(self.root) if not entry.is_dir()]
        if not present or any(map(_is_image, loose)):
            stray = next(filter(_is_image, loose), self.root)
            raise DataError(
                f"{stray} has no class. Put each image in a folder, as in {self.root}/<class>/1.jpg."
            )
        self.paths: list[str] = []
        labels, skipped = [], []
        for name in present:
            if name not in self.label_names:
                raise DataError(
                    f"{self.root / name} is not one of the classes {self.label_names[:20]}. Rename the folder, "
                    "or add it to label_names."
                )
            files = list(_files(self.root / name))
            images = list(filter(_is_image, files))
            if not images:
                raise DataError(
                    f"{self.root / name} has no images (such as .jpg or .png files). Fill or remove it."
                )
            self.paths += images
            labels += [self.label_names.index(name)] * len(images)
            skipped += [file for file in files if not _is_image(file)]
        if skipped:
            logger.warning(
                "Skipping %d files that have no image suffix, such as %s.", len(skipped), skipped[0]
            )
        for _, problem in odd_labels(Counter(self.label_names[label] for label in labels)):
            logger.warning("%s: %s", self.root, problem)
        self.labels = np.array(labels, np.int64)
        logger.info("%s: %d images in %d classes", self.root, len(labels), len(present))

    def _image(self, index: int) -> Image.Image:
        return read_image(self.paths[index], self.mode)


class ImageNetDataset(ImageFolderDataset):
    """`root/train/<class>/` or `root/val/<class>/`. Both number their classes as `train` does."""

    def __init__(self, root: PathLike, train: bool = True, transform: Transform = None) -> None:
        root = _folder(root)
        held_out = next((name for name in ("val", "validation", "test") if (root / name).is_dir()), "val")
        names = folder_label_names(root / "train") if (root / "train").is_dir() else None
        super().__init__(root / ("train" if train else held_out), transform, names)


class _PackedImages(_Images):
    """Images that are held in memory. Nothing is downloaded: `download=True` only changes the error."""

    def __init__(
        self, root: PathLike, train: bool = True, transform: Transform = None, download: bool = False
    ) -> None:
        try:
            super().__init__(root, transform)
            self.pixels, self.labels = self._read(train)
        except DataError as error:
            raise DataError(f"{error}{' LiBai does not download data sets.' * bool(download)}") from None

    def _read(self, train: bool) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _find(self, names: Sequence[str]) -> Path:
        if (path := find_file(self.root, names)) is None:
            raise DataError(
                f"There is no {' or '.join(names[:2])} in {self.root} or two folders down. Put the files there, "
                "unpacked if they came as a tar or zip archive."
            )
        return path

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.pixels).data)
        digest.update(self.labels.astype(np.int64).tobytes())
        return digest.hexdigest()[:16]

    def _image(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])


class MNISTDataset(_PackedImages):
    """The idx files of MNIST or Fashion-MNIST, gzipped or not."""

    def _read(self, train: bool) -> tuple[np.ndarray, np.ndarray]:
        def find(kind: str, dimensions: int) -> Path:
            stem = f"{'train' if train else 't10k'}-{kind}"
            return self._find(
                [f"{stem}{dash}idx{dimensions}-ubyte{gz}" for dash in "-." for gz in ("", ".gz")]
            )

        images, labels = find("images", 3), find("labels", 1)
        pixels, classes = read_idx(images, 3), read_idx(labels, 1)
        if len(pixels) != len(classes):
            raise DataError(
                f"{images} has {len(pixels)} images, but {labels} has {len(classes)} labels. Use files that "
                "belong together."
            )
        return pixels, classes


class CIFAR10Dataset(_PackedImages):
    """The files of CIFAR-10's binary version or its "python version"."""

    _classes, _train, _test = 10, [f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]

    def _read(self, train: bool) -> tuple[np.ndarray, np.ndarray]:
        paths = [
            find_file(self.root, [f"{name}.bin"]) or self._find([f"{name}.bin", name])
            for name in (self._train if train else self._test)
        ]
        pixels, labels = zip(*(read_cifar(path, self._classes) for path in paths), strict=True)
        return np.ascontiguousarray(np.concatenate(pixels)), np.concatenate(labels)


class CIFAR100Dataset(CIFAR10Dataset):
    """The same for CIFAR-100, with its 100 fine labels."""

    _classes, _train, _test = 100, ["train"], ["test"]
