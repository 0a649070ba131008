"""nanoGPT's CPU recipe for Shakespeare by characters. Give it the text: corpus.path=input.txt."""

from libai.config import LazyCall
from libai.tokenizer import CharTokenizer

from .gpt_quickstart import corpus, dataloader, graph, model, optim, tokenization, train

corpus.path = "input.txt"
corpus.max_seq_length = 64
tokenization.tokenizer = LazyCall(CharTokenizer)(path="${corpus.path}")

model.cfg.hidden_layers = 4
model.cfg.hidden_size = 128
model.cfg.ffn_hidden_size = 512
model.cfg.num_attention_heads = 4
model.cfg.bias = False

optim.lr = 1e-3
optim.betas = (0.9, 0.99)
optim.weight_decay = 0.1

train.output_dir = "output/shakespeare_char"
train.seed = 1337
train.global_batch_size = 12
train.train_iter = 2000
train.warmup_ratio = 0.05
train.scheduler.warmup_factor = 0.01
train.scheduler.alpha = 0.1
train.log_period = 50
train.checkpointer.period = 1000
train.evaluation.eval_period = 250
train.sample.prompt = "\n"
