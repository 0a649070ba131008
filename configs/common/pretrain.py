"""The optimizer and schedule that the pre-training recipes share."""

from libai.config import LazyCall
from libai.evaluation import PPLEvaluator

from .optim import optim
from .train import train

train.global_batch_size = 256  # fixed, so that the run is the same on any number of ranks
train.train_micro_batch_size = 4
train.test_micro_batch_size = 4
train.shrink_micro_batch = True
train.train_iter = 100_000
train.warmup_ratio = 0.01
train.scheduler.alpha = 0.1
train.checkpointer.period = 1000
train.checkpointer.max_to_keep = 5
train.evaluation.evaluator = LazyCall(PPLEvaluator)()
train.evaluation.eval_period = 1000
train.evaluation.eval_iter = 100
train.evaluation.eval_metric = "lm_loss"  # of the first test set, which is the validation part
train.evaluation.eval_mode = "min"
