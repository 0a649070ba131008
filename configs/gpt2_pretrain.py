"""Pre-train a model of the size of GPT-2 small.

Give it token files made with --tokenizer-name openai-community/gpt2 --append-eod:
dataloader.train.dataset.0.data_prefix=data/web_text_document
"""

from libai.config import LazyCall
from libai.hub import load_tokenizer

from .common.data.gpt_dataset import dataloader, tokenization
from .common.models.gpt import pretrain_model as model
from .common.models.graph import graph
from .common.pretrain import optim, train

tokenization.tokenizer = LazyCall(load_tokenizer)(name_or_folder="openai-community/gpt2")
dataloader.train.dataset[0].max_seq_length = "${model.cfg.max_seq_length}"

model.cfg.vocab_size = None  # the tokenizer's
model.cfg.max_seq_length = 1024
model.cfg.hidden_layers = 12
model.cfg.hidden_size = 768
model.cfg.ffn_hidden_size = 3072
model.cfg.num_attention_heads = 12
model.cfg.activation = "gelu_tanh"

optim.lr = 6e-4
optim.betas = (0.9, 0.95)
optim.weight_decay = 0.1

train.output_dir = "output/gpt2_pretrain"
