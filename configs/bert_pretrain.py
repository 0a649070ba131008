"""Pre-train a model of the size of BERT base.

Give it token files made with --tokenizer-name google-bert/bert-base-uncased --split-sentences:
dataloader.train.dataset.0.data_prefix=data/web_text_sentence
"""

from libai.config import LazyCall
from libai.hub import load_tokenizer

from .common.data.bert_dataset import dataloader, tokenization
from .common.models.bert import pretrain_model as model
from .common.models.graph import graph
from .common.pretrain import optim, train

tokenization.tokenizer = LazyCall(load_tokenizer)(name_or_folder="google-bert/bert-base-uncased")
dataloader.train.dataset[0].max_seq_length = "${model.cfg.max_position_embeddings}"
dataloader.train.dataset[0].binary_head = "${model.cfg.add_binary_head}"

model.cfg.vocab_size = None  # the tokenizer's
model.cfg.max_position_embeddings = 512
model.cfg.hidden_layers = 12
model.cfg.hidden_size = 768
model.cfg.intermediate_size = 3072
model.cfg.num_attention_heads = 12

optim.lr = 1e-4

train.output_dir = "output/bert_pretrain"
