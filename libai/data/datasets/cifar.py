"""The original LiBai's import path for these classes."""

from libai.data.datasets.images import CIFAR10Dataset, CIFAR100Dataset

__all__ = ["CIFAR10Dataset", "CIFAR100Dataset"]
