"""BERT's tasks on token files. Set `dataloader.train.dataset[0].data_prefix` and the tokenizer's file."""

from libai.config import LazyCall
from libai.data.datasets import BertDataset
from libai.tokenizer import BertTokenizer

from .token_files import dataloader_with, tokenization_with

tokenization = tokenization_with(LazyCall(BertTokenizer)(vocab_file="vocab.txt", do_lower_case=True))
dataloader = dataloader_with(
    BertDataset,
    "bert",
    max_seq_length=512,
    mask_lm_prob=0.15,
    short_seq_prob=0.1,
    binary_head=True,
    masking_style="bert-cn-wwm",
)
