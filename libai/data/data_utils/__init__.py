"""Token files: Megatron's `.bin` and `.idx`, and making them from text."""

from libai.data.data_utils import indexed_dataset
from libai.data.data_utils.indexed_dataset import IndexedDataset, get_indexed_dataset

__all__ = ["IndexedDataset", "get_indexed_dataset", "indexed_dataset"]
