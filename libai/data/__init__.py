"""Samples, sample order and loaders."""

from libai.data.build import (
    build_image_test_loader,
    build_image_train_loader,
    build_nlp_test_loader,
    build_nlp_train_loader,
    build_nlp_train_val_test_loader,
)
from libai.data.identity import fingerprint
from libai.data.loader import seek, trivial_batch_collator
from libai.data.mixup import Mixup
from libai.data.padding import trim_padding
from libai.data.samplers import CyclicSampler, SingleRoundSampler
from libai.data.structures import DistTensorData, Instance

__all__ = [
    "CyclicSampler",
    "DistTensorData",
    "Instance",
    "Mixup",
    "SingleRoundSampler",
    "build_image_test_loader",
    "build_image_train_loader",
    "build_nlp_test_loader",
    "build_nlp_train_loader",
    "build_nlp_train_val_test_loader",
    "fingerprint",
    "seek",
    "trim_padding",
    "trivial_batch_collator",
]
