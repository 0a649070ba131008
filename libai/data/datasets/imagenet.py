"""The original LiBai's import path for this class."""

from libai.data.datasets.images import ImageNetDataset

__all__ = ["ImageNetDataset"]
