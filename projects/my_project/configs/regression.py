"""The same for labels that are scores, as in STS-B: one output, squared error, and correlations."""

from libai.config import LazyCall
from libai.evaluation import RegEvaluator

from .config import dataloader, graph, model, optim, task, tokenization, train

del task["label_names"]
model.label_names = None
for _dataset in dataloader.train.dataset[0], dataloader.test[0].dataset:
    _dataset.label_names = None
    _dataset.regression = True

train.evaluation.evaluator = LazyCall(RegEvaluator)()
train.evaluation.eval_metric = "corr"
