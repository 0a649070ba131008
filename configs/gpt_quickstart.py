"""A small byte-level GPT on Python's language reference. For your own text, add corpus.path=my.txt."""

from libai.config import LazyCall
from libai.evaluation import PPLEvaluator

from .common.data.text import corpus, dataloader, tokenization
from .common.models.gpt import pretrain_model as model
from .common.models.graph import graph
from .common.optim import optim
from .common.train import train

corpus.max_seq_length = 64
dataloader.train.dataset[0].stride = 1

model.cfg.vocab_size = None  # the tokenizer's
model.cfg.max_seq_length = "${corpus.max_seq_length}"
model.cfg.hidden_layers = 4
model.cfg.hidden_size = 128
model.cfg.ffn_hidden_size = 512
model.cfg.num_attention_heads = 4

optim.lr = 3e-3
optim.betas = (0.9, 0.99)

train.output_dir = "output/gpt_quickstart"
train.global_batch_size = 16  # fixed, so that the run is the same on any number of ranks
train.train_micro_batch_size = None
train.train_iter = 500
train.warmup_ratio = 0.1
train.scheduler.alpha = 0.1
train.checkpointer.period = 250
train.evaluation.evaluator = LazyCall(PPLEvaluator)()
train.evaluation.eval_period = 250
train.evaluation.eval_metric = "lm_loss"
train.evaluation.eval_mode = "min"
train.sample.enabled = True
train.sample.prompt = "The "
