"""The original LiBai's import path for this class."""

from libai.data.datasets.images import MNISTDataset

__all__ = ["MNISTDataset"]
