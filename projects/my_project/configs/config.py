"""BERT on labelled text. As it stands, a tiny BERT learns the sample, offline.

For a real run, add: task.pretrained=google-bert/bert-base-uncased task.folder=PATH/TO/SST-2
"""

from pathlib import Path

from configs.common.models.bert import cfg as bert
from configs.common.models.graph import graph
from configs.common.optim import optim
from configs.common.train import train
from libai.config import LazyCall
from libai.data import build_nlp_test_loader, build_nlp_train_loader, trim_padding
from libai.evaluation import ClsEvaluator, F1Evaluator, MatthewsEvaluator
from projects.my_project.dataset.task import TaskDataset, build_tokenizer, find_label_names
from projects.my_project.modeling.classifier import build_classifier

task = dict(
    pretrained=None,  # a name on the Hugging Face hub, or a folder
    folder=str(Path(__file__).resolve().parents[1] / "dataset" / "sample"),  # has train.* and dev.*
    columns=None,  # [text, label] or [text, second text, label]; GLUE's are found without it
    label_names=None,  # by default the training file's labels, sorted
    max_seq_length=128,
    max_rows=None,  # of the training file
)
_label_names = LazyCall(find_label_names)(
    folder="${task.folder}", columns="${task.columns}", given="${task.label_names}"
)

tokenization = dict(
    tokenizer=LazyCall(build_tokenizer)(
        pretrained="${task.pretrained}", folder="${task.folder}", columns="${task.columns}"
    )
)


def _dataset(split, max_rows=None):
    # The trainer adds the tokenizer.
    return LazyCall(TaskDataset)(
        folder="${task.folder}",
        split=split,
        columns="${task.columns}",
        label_names=_label_names,
        max_seq_length="${task.max_seq_length}",
        max_rows=max_rows,
    )


_loading = dict(collate_fn=trim_padding, num_workers=0)
dataloader = dict(
    train=LazyCall(build_nlp_train_loader)(dataset=[_dataset("train", "${task.max_rows}")], **_loading),
    test=[LazyCall(build_nlp_test_loader)(dataset=_dataset("dev"), **_loading)],
)

# The sizes of a model that is not pretrained. The trainer takes the vocabulary's from the tokenizer.
bert.update(vocab_size=None, hidden_layers=2, hidden_size=128, num_attention_heads=4, intermediate_size=256)
bert.add_binary_head = False  # that is pre-training's
model = LazyCall(build_classifier)(name_or_folder="${task.pretrained}", label_names=_label_names, cfg=bert)

optim.lr = 5e-5

graph.enabled = False  # batches differ in length, and a graph compiles again for each
graph.max_shapes = 16

train.output_dir = "output/my_project"
train.global_batch_size = 16  # fixed, so that the run is the same on any number of ranks
train.train_micro_batch_size = None
train.test_micro_batch_size = 8
train.train_iter = 200  # or set train.train_epoch; the longer of the two counts
train.warmup_ratio = 0.1
train.checkpointer.period = 1000
train.checkpointer.max_to_keep = 2
train.evaluation.eval_period = 1000
train.evaluation.evaluator = [
    LazyCall(ClsEvaluator)(topk=[1]),
    LazyCall(F1Evaluator)(),
    LazyCall(MatthewsEvaluator)(),
]
