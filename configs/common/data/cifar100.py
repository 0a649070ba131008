"""CIFAR-100 at dataloader.train.dataset.0.root, enlarged to the 224 pixels of the shipped models."""

from omegaconf import OmegaConf

from libai.config import LazyCall
from libai.data import Mixup, build_image_test_loader, build_image_train_loader, transforms
from libai.data.datasets import CIFAR100Dataset

_normalize = LazyCall(transforms.Normalize)(mean=[0.507, 0.487, 0.441], std=[0.267, 0.256, 0.276])

train_aug = LazyCall(transforms.Compose)(
    transforms=[
        LazyCall(transforms.RandomResizedCrop)(size=224, scale=[0.5, 1.0], interpolation="bicubic"),
        LazyCall(transforms.RandomHorizontalFlip)(p=0.5),
        _normalize,
    ]
)
test_aug = LazyCall(transforms.Compose)(
    transforms=[LazyCall(transforms.Resize)(size=224, interpolation="bicubic"), _normalize]
)

dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_image_train_loader)(
    dataset=[LazyCall(CIFAR100Dataset)(root="./dataset", train=True, transform=train_aug)],
    mixup_func=LazyCall(Mixup)(num_classes=100, mixup_alpha=0.8, cutmix_alpha=1.0),
    num_workers=4,
)
dataloader.test = [
    LazyCall(build_image_test_loader)(
        dataset=LazyCall(CIFAR100Dataset)(
            root="${dataloader.train.dataset.0.root}", train=False, transform=test_aug
        ),
        num_workers=4,
    )
]
