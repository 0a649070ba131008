"""Pre-train a Llama of the size of SmolLM2-135M.

Give it token files made with --tokenizer-name HuggingFaceTB/SmolLM2-135M-Instruct --append-eod:
dataloader.train.dataset.0.data_prefix=data/web_text_document
"""

from libai.config import LazyCall
from libai.hub import load_tokenizer

from .common.data.gpt_dataset import dataloader, tokenization
from .common.models.graph import graph
from .common.models.llama import pretrain_model as model
from .common.pretrain import optim, train

tokenization.tokenizer = LazyCall(load_tokenizer)(name_or_folder="HuggingFaceTB/SmolLM2-135M-Instruct")
dataloader.train.dataset[0].max_seq_length = "${model.cfg.max_position_embeddings}"

model.cfg.vocab_size = None  # the tokenizer's
model.cfg.max_position_embeddings = 1024

optim.lr = 6e-4
optim.betas = (0.9, 0.95)
optim.weight_decay = 0.1

train.output_dir = "output/llama_pretrain"
