"""Image augmentation on Pillow and NumPy.

Draws come from the global generators, which the loader seeds from the run's seed and the sample's position.
`Normalize` and `RandomErasing` give float arrays [channels, height, width]; the others map images to images.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from libai.errors import ConfigError, DataError
from libai.utils.checks import check_count, check_probability

Size = int | Sequence[int]


def to_array(image: Any) -> np.ndarray:
    """An image as float32 [channels, height, width] from 0 to 1. Floats are taken to be in that form."""
    array = np.asarray(image.numpy() if hasattr(image, "numpy") else image)
    if array.dtype == np.uint8 and array.ndim in (2, 3):
        return np.atleast_3d(array).transpose(2, 0, 1).astype(np.float32, order="C") / np.float32(255)
    if array.dtype.kind != "f" or array.ndim != 3:
        raise DataError(
            f"A transform gave {array.dtype} of shape {array.shape}. It must give a Pillow image, or floats "
            "shaped [channels, height, width]."
        )
    return array.astype(np.float32, copy=False)


def _height_width(size: Size) -> tuple[int, int]:
    pair = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(pair) != 2 or not all(type(side) is int and side > 0 for side in pair):
        raise ConfigError(f"size={size!r} must be a number of pixels, or [height, width].")
    return pair[0], pair[1]


def _resampling(name: str) -> Image.Resampling:
    if str(name).upper() not in Image.Resampling.__members__:
        raise ConfigError(f"interpolation={name!r} must be nearest, bilinear, bicubic or lanczos.")
    return Image.Resampling[name.upper()]


def _random_box(
    width: int, height: int, scale: Sequence[float], ratio: Sequence[float]
) -> tuple[int, int, int, int] | None:
    """Left, top, right and bottom of a box with that share of the area and that ratio of width to height."""
    for _ in range(10):
        area = width * height * random.uniform(*scale)
        aspect = math.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1])))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    return None


def _ranges(scale: Sequence[float], ratio: Sequence[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    for key, pair, most in ("scale", scale, 1), ("ratio", ratio, math.inf):
        if not isinstance(pair, Sequence) or len(pair) != 2 or not 0 < pair[0] <= pair[1] <= most:
            raise ConfigError(f"{key}={pair!r} must be [low, high], above 0 and at most {most}.")
    return tuple(scale), tuple(ratio)


class Compose:
    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            if isinstance(transform, _OnImages) and not isinstance(image, Image.Image):
                raise ConfigError(f"{type(transform).__name__} takes an image. Put it before Normalize.")
            image = transform(image)
        return image


class _OnImages:
    """A transform from image to image."""


class Resize(_OnImages):
    """To [height, width], or with one number so that the shorter side has that length."""

    def __init__(self, size: Size, interpolation: str = "bilinear") -> None:
        self.height, self.width = _height_width(size)
        self.keeps_shape, self.resampling = isinstance(size, int), _resampling(interpolation)

    def __call__(self, image: Image.Image) -> Image.Image:
        width, height = self.width, self.height
        if self.keeps_shape:
            width, height = (side * self.width // min(image.size) for side in image.size)
        return image.resize((width, height), self.resampling)


class CenterCrop(_OnImages):
    """A smaller image is padded with black."""

    def __init__(self, size: Size) -> None:
        self.height, self.width = _height_width(size)

    def __call__(self, image: Image.Image) -> Image.Image:
        left, top = round((image.width - self.width) / 2), round((image.height - self.height) / 2)
        return image.crop((left, top, left + self.width, top + self.height))


class RandomCrop(_OnImages):
    """A crop of the image with `padding` black pixels around it."""

    def __init__(self, size: Size, padding: int = 0) -> None:
        (self.height, self.width), self.padding = _height_width(size), check_count("padding", padding, 0)

    def __call__(self, image: Image.Image) -> Image.Image:
        spare = image.width - self.width, image.height - self.height
        if min(spare) + 2 * self.padding < 0:
            raise DataError(
                f"RandomCrop cannot take {self.width} x {self.height} pixels from an image of {image.width} x "
                f"{image.height}. Resize it first."
            )
        left, top = (random.randint(-self.padding, room + self.padding) for room in spare)
        return image.crop((left, top, left + self.width, top + self.height))


class RandomResizedCrop(_OnImages):
    """A box with a share `scale` of the area and a `ratio` of width to height, resized to `size`."""

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
    ) -> None:
        self.height, self.width = _height_width(size)
        (self.scale, self.ratio), self.resampling = _ranges(scale, ratio), _resampling(interpolation)

    def __call__(self, image: Image.Image) -> Image.Image:
        size = self.width, self.height
        if box := _random_box(*image.size, self.scale, self.ratio):
            return image.resize(size, self.resampling, box)
        return ImageOps.fit(image, size, self.resampling)


class RandomHorizontalFlip(_OnImages):
    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability("p", p)

    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.mirror(image) if random.random() < self.p else image


class ColorJitter(_OnImages):
    """Each property is multiplied by a factor within that distance of 1, in random order."""

    def __init__(self, brightness: float = 0.0, contrast: float = 0.0, saturation: float = 0.0) -> None:
        self.spreads = [
            (ImageEnhance.Brightness, check_probability("brightness", brightness)),
            (ImageEnhance.Contrast, check_probability("contrast", contrast)),
            (ImageEnhance.Color, check_probability("saturation", saturation)),
        ]

    def __call__(self, image: Image.Image) -> Image.Image:
        for enhancer, spread in random.sample(self.spreads, 3):
            if spread:
                image = enhancer(image).enhance(random.uniform(1 - spread, 1 + spread))
        return image


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(
        image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor="gray"
    )


# Each takes a strength from -1 to 1.
_OPERATIONS: tuple[Callable[[Image.Image, float], Image.Image], ...] = (
    lambda image, s: image,
    lambda image, s: ImageOps.autocontrast(image),
    lambda image, s: ImageOps.equalize(image),
    lambda image, s: ImageOps.posterize(image, 8 - round(4 * abs(s))),
    lambda image, s: ImageOps.solarize(image, round(256 * (1 - abs(s)))),
    lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * s),
    lambda image, s: image.rotate(30 * s, Image.Resampling.BILINEAR, fillcolor="gray"),
    lambda image, s: _affine(image, 1, 0.3 * s, 0, 0, 1, 0),
    lambda image, s: _affine(image, 1, 0, 0, 0.3 * s, 1, 0),
    lambda image, s: _affine(image, 1, 0, 0.45 * s * image.width, 0, 1, 0),
    lambda image, s: _affine(image, 1, 0, 0, 0, 1, 0.45 * s * image.height),
)


class RandAugment(_OnImages):
    """`num_ops` of 14 changes of colour and geometry, each at a `magnitude` from 0 to 30."""

    def __init__(self, num_ops: int = 2, magnitude: float = 9) -> None:
        if type(num_ops) is not int or num_ops < 0 or not 0 <= magnitude <= 30:
            raise ConfigError(
                f"RandAugment needs num_ops of 0 or more and a magnitude from 0 to 30, not {num_ops!r} and "
                f"{magnitude!r}."
            )
        self.num_ops, self.strength = num_ops, magnitude / 30

    def __call__(self, image: Image.Image) -> Image.Image:
        for operation in random.choices(_OPERATIONS, k=self.num_ops):
            image = operation(image, random.choice((-1, 1)) * self.strength)
        return image


class Normalize:
    """(pixels from 0 to 1 - mean) / std, with one number for all channels or one for each."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean, self.std = (np.array(x, np.float32).reshape(-1, 1, 1) for x in (mean, std))
        if not (self.std > 0).all():
            raise ConfigError(f"Normalize's std={std} must be above 0.")

    def __call__(self, image: Any) -> np.ndarray:
        array = to_array(image)
        if not {len(self.mean), len(self.std)} <= {1, len(array)}:
            raise ConfigError(
                f"Normalize has {len(self.mean)} means and {len(self.std)} deviations for an image of "
                f"{len(array)} channels. Give one of each, or one for each channel."
            )
        return (array - self.mean) / self.std


class RandomErasing:
    """With probability `p`, fills a box with standard normal noise. It goes after `Normalize`."""

    def __init__(
        self, p: float = 0.25, scale: Sequence[float] = (0.02, 1 / 3), ratio: Sequence[float] = (0.3, 3.3)
    ) -> None:
        self.p, (self.scale, self.ratio) = check_probability("p", p), _ranges(scale, ratio)

    def __call__(self, image: Any) -> np.ndarray:
        array = to_array(image)
        _, height, width = array.shape
        if random.random() < self.p and (box := _random_box(width, height, self.scale, self.ratio)):
            array, (left, top, right, bottom) = array.copy(), box
            array[:, top:bottom, left:right] = np.random.standard_normal(
                (len(array), bottom - top, right - left)
            )
        return array


def draws_nothing(transform: Any) -> bool:
    """Whether a transform is known not to be random, which saves the loader seeding for each sample."""
    if type(transform) is Compose:
        return all(map(draws_nothing, transform.transforms))
    return transform is None or type(transform) in (Resize, CenterCrop, Normalize)
