"""A small ViT from scratch on Fashion-MNIST, or on other files in MNIST's format: task.folder=PATH"""

from configs.common.models.graph import graph
from configs.common.models.vit.vit_tiny_patch16_224 import model
from configs.common.optim import optim
from configs.common.train import train
from libai.config import LazyCall
from libai.data import build_image_test_loader, build_image_train_loader, transforms
from libai.data.datasets import MNISTDataset
from libai.evaluation import ClsEvaluator

task = dict(folder="/usr/share/datasets/fashion-mnist")  # where `apt install dataset-fashion-mnist` puts it


def _dataset(train):
    # A run this short does not overfit, so it has no augmentation. finetune.py shows some.
    normalize = LazyCall(transforms.Normalize)(mean=0.286, std=0.353)
    return LazyCall(MNISTDataset)(root="${task.folder}", train=train, transform=normalize)


dataloader = dict(
    train=LazyCall(build_image_train_loader)(dataset=[_dataset(True)], mixup_func=None, num_workers=0),
    test=[LazyCall(build_image_test_loader)(dataset=_dataset(False), num_workers=0)],
)

model.cfg.update(
    img_size=28, patch_size=7, in_chans=1, embed_dim=64, depth=4, num_heads=4, mlp_ratio=2.0, num_classes=10
)

optim.lr = 2e-3
optim.weight_decay = 0.05

train.output_dir = "output/image_classification"
train.global_batch_size = 128  # fixed, so that the run is the same on any number of ranks
train.train_micro_batch_size = None
train.test_micro_batch_size = 250
train.train_iter = 0
train.train_epoch = 5
train.warmup_ratio = 0.1
train.log_period = 100
train.evaluation.eval_after_n_epoch = 1
train.evaluation.evaluator = LazyCall(ClsEvaluator)(topk=[1])
