"""Pre-train a model of the size of RoBERTa base.

Give it token files made with --tokenizer-name FacebookAI/roberta-base:
dataloader.train.dataset.0.data_prefix=data/web_text_document
"""

from libai.config import LazyCall
from libai.hub import load_tokenizer

from .common.data.roberta_dataset import dataloader, tokenization
from .common.models.graph import graph
from .common.models.roberta import pretrain_model as model
from .common.pretrain import optim, train

tokenization.tokenizer = LazyCall(load_tokenizer)(name_or_folder="FacebookAI/roberta-base")

model.cfg.vocab_size = None  # the tokenizer's

optim.lr = 1e-4
optim.betas = (0.9, 0.98)

train.output_dir = "output/roberta_pretrain"
