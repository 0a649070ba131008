"""Mixup and CutMix: blend pairs of images, and their labels in the same proportion."""

from __future__ import annotations

import math
import random
from dataclasses import replace

import numpy as np

from libai.data.structures import DistTensorData, Instance
from libai.errors import ConfigError, DataError
from libai.parallel import shards
from libai.runtime import flow
from libai.utils.checks import check_count, check_probability


class Mixup:
    """A train loader's `mixup_func`. Labels become rows of class probabilities.

    The loader mixes the samples at positions 2k and 2k + 1 of the run with each other, by draws seeded from k,
    so that neither layout nor micro-batch size matters. A pair is mixed with probability `prob`, in a proportion
    drawn from Beta(alpha, alpha). If both alphas are above 0, `switch_prob` is the share of CutMix.
    """

    def __init__(
        self,
        num_classes: int,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 0.0,
        prob: float = 1.0,
        switch_prob: float = 0.5,
        label_smoothing: float = 0.1,
    ) -> None:
        check_count("Mixup's num_classes", num_classes, 2)
        if min(mixup_alpha, cutmix_alpha) < 0 or not (mixup_alpha or cutmix_alpha):
            raise ConfigError(
                f"Of mixup_alpha={mixup_alpha} and cutmix_alpha={cutmix_alpha}, one must be above 0 and "
                "neither below. To train without mixing, set mixup_func to null."
            )
        self.num_classes, self.mixup_alpha, self.cutmix_alpha = num_classes, mixup_alpha, cutmix_alpha
        self.prob = check_probability("prob", prob)
        self.switch_prob = check_probability("switch_prob", switch_prob)
        self.label_smoothing = check_probability("label_smoothing", label_smoothing)

    def __call__(self, images: flow.Tensor, labels: flow.Tensor) -> tuple[flow.Tensor, flow.Tensor]:
        """Mix the neighbouring rows of a local batch. One that the loader has mixed passes as it is."""
        if labels.ndim == 2 and labels.shape[1] == self.num_classes:
            return images, labels
        pixels, classes = shards.read_local(images), shards.read_local(labels)
        partners = [(row, (row ^ 1) % len(pixels)) for row in range(len(pixels))]
        mixed = [self._mix(pixels[a], classes[a], pixels[b], classes[b]) for a, b in partners]
        images, labels = (flow.tensor(np.stack(x), device=images.device) for x in zip(*mixed, strict=True))
        return images, labels

    def mix(self, sample: Instance, partner: Instance) -> Instance:
        """`sample` with some of `partner` in it."""
        names = "images", "labels"
        fields = [getattr(one, name, None) for one in (sample, partner) for name in names]
        tensors = [field.tensor for field in fields if isinstance(field, DistTensorData)]
        if len(tensors) < len(fields):
            raise DataError("Mixup needs samples whose fields `images` and `labels` are DistTensorData.")
        mixed = Instance(**sample.get_fields())
        for name, array in zip(names, self._mix(*map(shards.read_local, tensors)), strict=True):
            mixed.set(name, replace(sample.get(name), tensor=flow.from_numpy(array)))
        return mixed

    def _mix(
        self, image: np.ndarray, label: np.ndarray, other: np.ndarray, other_label: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if image.shape != other.shape or image.dtype.kind != "f":
            raise DataError(
                f"Mixup needs float images of one shape, not {image.dtype} of {image.shape} and {other.shape}. "
                "Crop or resize them in the data set's transform."
            )
        if random.random() >= self.prob:
            share, image = 1.0, image.copy()
        elif self.cutmix_alpha and (not self.mixup_alpha or random.random() < self.switch_prob):
            side = math.sqrt(1 - random.betavariate(self.cutmix_alpha, self.cutmix_alpha))
            box = (..., *(_span(length, side) for length in image.shape[-2:]))
            image = image.copy()
            image[box] = other[box]
            share = 1 - image[box].size / image.size
        else:
            share = random.betavariate(self.mixup_alpha, self.mixup_alpha)
            image = share * image + (1 - share) * other
        target = np.full(self.num_classes, self.label_smoothing / self.num_classes, np.float32)
        for one, weight in (label, share), (other_label, 1 - share):
            if one.size != 1 or one.item() not in range(self.num_classes):
                raise DataError(
                    f"The label {one} is not one of Mixup's classes, 0 to {self.num_classes - 1}."
                )
            target[int(one.item())] += weight * (1 - self.label_smoothing)
        return image, target


def _span(length: int, share: float) -> slice:
    """That share of `length` around a random centre, cut off at the edges."""
    centre, half = random.random() * length, share * length / 2
    return slice(max(round(centre - half), 0), round(centre + half))
