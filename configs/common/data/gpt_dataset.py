"""Next-token prediction on token files. Set `dataloader.train.dataset[0].data_prefix` and the tokenizer's files."""

from libai.config import LazyCall
from libai.data.datasets import GPT2Dataset
from libai.tokenizer import GPT2Tokenizer

from .token_files import dataloader_with, tokenization_with

tokenization = tokenization_with(LazyCall(GPT2Tokenizer)(vocab_file="vocab.json", merges_file="merges.txt"))
dataloader = dataloader_with(GPT2Dataset, "gpt-2", max_seq_length=1024)
