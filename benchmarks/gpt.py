"""The benchmarks' config: a GPT on random tokens, with the trainer's default settings."""

from benchmarks.measured_rank import RandomTokens
from configs.common.models.gpt import pretrain_model as model  # noqa: F401
from configs.common.models.graph import graph  # noqa: F401
from configs.common.optim import optim  # noqa: F401
from configs.common.train import train
from libai.config import LazyCall
from libai.data import build_nlp_train_loader

tokens = LazyCall(RandomTokens)(length="${model.cfg.max_seq_length}", vocab_size="${model.cfg.vocab_size}")
dataloader = dict(train=LazyCall(build_nlp_train_loader)(dataset=tokens, num_workers=0))
del tokens
train.train_micro_batch_size = None
train.evaluation.enabled = False
