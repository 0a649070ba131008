"""Span corruption on token files. Set `dataloader.train.dataset[0].data_prefix` and the tokenizer's file."""

from libai.config import LazyCall
from libai.data.datasets import T5Dataset
from libai.tokenizer import t5_tokenizer

from .token_files import dataloader_with, tokenization_with

# vocab_file is a SentencePiece model, or BERT's vocab.txt.
tokenization = tokenization_with(LazyCall(t5_tokenizer)(vocab_file="spiece.model", extra_ids=100))
dataloader = dataloader_with(
    T5Dataset,
    "t5",
    max_seq_length=512,
    max_seq_length_dec=128,
    masked_lm_prob=0.15,
    short_seq_prob=0.0,
    full_masks=True,
)
