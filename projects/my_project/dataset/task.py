"""A folder of labelled text, with a file for each split: train.tsv and dev.tsv, or .csv, .jsonl, .parquet."""

import re
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from libai.data.datasets import LabelledTextDataset, read_label_names
from libai.data.datasets.labelled import read_labelled
from libai.errors import DataError
from libai.hub import load_tokenizer
from libai.tokenizer import FastTokenizer

OTHER_NAMES = {"dev": ["dev_matched", "validation", "valid", "val"]}
SPECIAL_TOKENS = dict(pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]")


def find_split(folder, split):
    folder = Path(str(folder)).expanduser()
    if not folder.is_dir():
        raise DataError(
            f"There is no folder {folder.absolute()}. Set task.folder to one with train.* and dev.*."
        )
    files = sorted(folder.iterdir())
    for name in split, *OTHER_NAMES.get(split, ()):
        # The hub's files are numbered, as in train-00000-of-00001.parquet.
        pattern = rf"{re.escape(name)}(-\d+-of-\d+)?(\.(tsv|csv|txt|jsonl?|ndjson|parquet))?"
        found = [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]
        if len(found) > 1:
            raise DataError(
                f"{folder} has {[file.name for file in found]} for {split}. Join them or keep one."
            )
        if found:
            return found[0]
    raise DataError(f"{folder} has no {split}.tsv, .csv, .jsonl or .parquet. Add one, or change task.folder.")


def find_label_names(folder, columns, given):
    return read_label_names(find_split(folder, "train"), columns) if given is None else list(map(str, given))


class TaskDataset(LabelledTextDataset):
    """One split. To add or change fields, override `__getitem__`: they reach the model as keywords."""

    def __init__(self, folder, split, tokenizer, **options):
        super().__init__(find_split(folder, split), tokenizer, **options)


def build_tokenizer(pretrained, folder, columns, vocab_size=30000):
    """The pretrained model's own, or else one of the commonest words of the training file."""
    if pretrained:
        return load_tokenizer(pretrained)
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    table = read_labelled(find_split(folder, "train"), columns)
    texts = (table.text(row, column) for row in table.rows for column in range(len(table.columns) - 1))
    counts = Counter(
        word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
    )
    words = [*SPECIAL_TOKENS.values(), *(word for word, _ in counts.most_common(vocab_size))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    backend.post_processor = processors.BertProcessing(
        *((name, words.index(name)) for name in ("[SEP]", "[CLS]"))
    )
    return FastTokenizer(backend, **SPECIAL_TOKENS)
