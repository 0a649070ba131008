"""A published ViT on your own images, in train/<class>/ and val/<class>/: task.folder=PATH"""

from configs.common.data.imagenet import dataloader
from configs.common.models.graph import graph
from configs.common.optim import optim
from configs.common.train import train
from libai.config import LazyCall
from libai.data import transforms
from libai.evaluation import ClsEvaluator, F1Evaluator
from libai.hub import load_pretrained
from projects.image_classification.classes import count_classes

task = dict(pretrained="google/vit-base-patch16-224", folder="images", image_size=224)

model = LazyCall(load_pretrained)(
    name_or_folder="${task.pretrained}", num_labels=LazyCall(count_classes)(folder="${task.folder}")
)

# The size and normalisation are those that the published model was trained with.
_size = ["${task.image_size}", "${task.image_size}"]
_normalize = LazyCall(transforms.Normalize)(mean=0.5, std=0.5)
dataloader.train.dataset[0].root = "${task.folder}"
dataloader.train.dataset[0].transform.transforms = [
    LazyCall(transforms.RandomResizedCrop)(size=_size, scale=[0.5, 1.0]),
    LazyCall(transforms.RandomHorizontalFlip)(p=0.5),
    _normalize,
]
dataloader.test[0].dataset.transform.transforms = [LazyCall(transforms.Resize)(size=_size), _normalize]
dataloader.train.num_workers = dataloader.test[0].num_workers = 1

optim.lr = 5e-5

graph.enabled = (
    False  # on a CPU a graph keeps every intermediate result, which takes much memory at this size
)

train.output_dir = "output/image_classification_finetune"
train.global_batch_size = 16
train.train_micro_batch_size = None
train.test_micro_batch_size = 16
train.train_iter = 0
train.train_epoch = 3
train.warmup_ratio = 0.1
train.evaluation.eval_after_n_epoch = 1
train.evaluation.evaluator = [LazyCall(ClsEvaluator)(topk=[1]), LazyCall(F1Evaluator)()]
