"""ImageNet, or any tree of train/<class>/ and val/<class>/, at dataloader.train.dataset.0.root."""

from omegaconf import OmegaConf

from libai.config import LazyCall
from libai.data import build_image_test_loader, build_image_train_loader, transforms
from libai.data.datasets import ImageNetDataset

_normalize = LazyCall(transforms.Normalize)(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])

train_aug = LazyCall(transforms.Compose)(
    transforms=[
        LazyCall(transforms.RandomResizedCrop)(size=224, interpolation="bicubic"),
        LazyCall(transforms.RandomHorizontalFlip)(p=0.5),
        LazyCall(transforms.RandAugment)(num_ops=2, magnitude=9),
        _normalize,
        LazyCall(transforms.RandomErasing)(p=0.25),
    ]
)
test_aug = LazyCall(transforms.Compose)(
    transforms=[
        LazyCall(transforms.Resize)(size=256, interpolation="bicubic"),
        LazyCall(transforms.CenterCrop)(size=224),
        _normalize,
    ]
)

dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_image_train_loader)(
    dataset=[LazyCall(ImageNetDataset)(root="./dataset", train=True, transform=train_aug)],
    mixup_func=None,  # or LazyCall(libai.data.Mixup)(num_classes=1000, mixup_alpha=0.8, cutmix_alpha=1.0)
    num_workers=4,
)
dataloader.test = [
    LazyCall(build_image_test_loader)(
        dataset=LazyCall(ImageNetDataset)(
            root="${dataloader.train.dataset.0.root}", train=False, transform=test_aug
        ),
        num_workers=4,
    )
]
