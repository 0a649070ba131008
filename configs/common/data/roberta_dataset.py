"""Masked tokens on token files. Set `dataloader.train.dataset[0].data_prefix` and the tokenizer's files."""

from libai.config import LazyCall
from libai.data.datasets import RobertaDataset
from libai.tokenizer import RobertaTokenizer

from .token_files import dataloader_with, tokenization_with

tokenization = tokenization_with(
    LazyCall(RobertaTokenizer)(vocab_file="vocab.json", merges_file="merges.txt")
)
dataloader = dataloader_with(
    RobertaDataset, "roberta", max_seq_length=512, mask_lm_prob=0.15, short_seq_prob=0.0
)
