"""The size of the model's head, from the data."""

from pathlib import Path

from libai.data.datasets import folder_label_names


def count_classes(folder):
    return len(folder_label_names(Path(folder, "train")))
