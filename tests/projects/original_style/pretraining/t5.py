"""Pre-trains T5 on the same files and the same vocab.txt as BERT."""

from configs.common.data.t5_dataset import dataloader, tokenization
from configs.common.models.t5 import pretrain_model as model

from .bert import graph, optim, train  # noqa: F401

tokenization.tokenizer.vocab_file = "chinese.txt"
dataset = dataloader.train.dataset[0]
dataset.data_prefix = dataset.indexed_dataset.data_prefix = "chinese_text_sentence"
dataset.update(max_seq_length=16, max_seq_length_dec=8)
del dataset.max_num_samples
dataloader.train.splits = [[8.0, 1.0, 1.0]]

model.cfg.update(
    hidden_size=16, hidden_layers=1, num_attention_heads=2, intermediate_size=32, max_position_embeddings=16
)
