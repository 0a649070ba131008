"""Pre-train a model of the size and design of T5 small.

Give it token files made with --tokenizer-name google-t5/t5-small:
dataloader.train.dataset.0.data_prefix=data/web_text_document
"""

from libai.config import LazyCall
from libai.hub import load_tokenizer

from .common.data.t5_dataset import dataloader, tokenization
from .common.models.graph import graph
from .common.models.t5 import pretrain_model as model
from .common.pretrain import optim, train

tokenization.tokenizer = LazyCall(load_tokenizer)(name_or_folder="google-t5/t5-small")
dataloader.train.dataset[0].full_masks = False

model.cfg.vocab_size = None  # the tokenizer's
model.cfg.hidden_layers = 6
model.cfg.hidden_size = 512
model.cfg.intermediate_size = 2048
model.cfg.num_attention_heads = 8
model.cfg.max_position_embeddings = None
model.cfg.relative_attention_num_buckets = 32
model.cfg.norm = "rms"
model.cfg.bias = False
model.cfg.activation = "relu"
model.cfg.scale_attention = False
model.cfg.scale_output = True

optim.lr = 3e-4

train.output_dir = "output/t5_pretrain"
