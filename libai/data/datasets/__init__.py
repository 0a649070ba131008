"""Data sets that come with LiBai."""

from libai.data.datasets.text import TextDataset

__all__ = ["TextDataset"]
