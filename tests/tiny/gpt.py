"""The base run of the tests: a 4-layer GPT of width 32, with a global batch of 8 and 4 updates an epoch."""

from configs.common.models.gpt import pretrain_model as model
from configs.common.models.graph import graph
from configs.common.optim import optim
from configs.common.train import train
from libai.config import LazyCall
from libai.data import build_nlp_test_loader, build_nlp_train_loader
from libai.evaluation import PPLEvaluator
from tests.tiny.data import Tokens

dropout = dict(p=0.0)
model.cfg.update(
    hidden_layers=4,
    vocab_size=65,
    hidden_size=32,
    ffn_hidden_size=64,
    num_attention_heads=4,
    max_seq_length=16,
    initializer_range=0.1,
    embedding_dropout_prob="${dropout.p}",
    attention_dropout_prob="${dropout.p}",
    output_dropout_prob="${dropout.p}",
)

dataloader = dict(
    train=LazyCall(build_nlp_train_loader)(dataset=LazyCall(Tokens)(size=32), num_workers=0),
    test=[LazyCall(build_nlp_test_loader)(dataset=LazyCall(Tokens)(size=13, first=100), num_workers=0)],
)

graph.required = True  # or a test of graph mode would pass on an eager run
optim.lr = 3e-3
optim.eps = 1e-5  # the key bias has no true gradient, and a smaller eps lets Adam magnify its rounding
train.update(
    global_batch_size=8, train_micro_batch_size=None, test_micro_batch_size=4, train_iter=12, log_period=1
)
train.evaluation.update(enabled=False, eval_metric="lm_loss", eval_mode="min")
train.evaluation.evaluator = LazyCall(PPLEvaluator)()
