"""Data sets that come with LiBai."""

from libai.data.datasets.bert_dataset import BertDataset
from libai.data.datasets.gpt_dataset import GPT2Dataset
from libai.data.datasets.roberta_dataset import RobertaDataset
from libai.data.datasets.t5_dataset import T5Dataset
from libai.data.datasets.text import TextDataset
from libai.data.datasets.wikitext import WikiTextDataset

__all__ = ["BertDataset", "GPT2Dataset", "RobertaDataset", "T5Dataset", "TextDataset", "WikiTextDataset"]
