"""Language modelling on a text file or folder. Point it at your own with `corpus.path=my.txt`."""

from omegaconf import OmegaConf

from libai.config import LazyCall
from libai.data import build_nlp_test_loader, build_nlp_train_loader
from libai.data.datasets import TextDataset
from libai.tokenizer import ByteTokenizer

# The data sets refer to this section, so a config that imports `dataloader` must import `corpus` too.
# With no path, the text is the language reference that comes with Python.
corpus = OmegaConf.create(dict(path=None, max_seq_length=128, validation_fraction=0.1))

tokenization = OmegaConf.create()
tokenization.tokenizer = LazyCall(ByteTokenizer)()
tokenization.append_eod = False
tokenization.make_vocab_size_divisible_by = 1


def _text(split):
    # The trainer adds the tokenizer.
    return LazyCall(TextDataset)(
        path="${corpus.path}",
        max_seq_length="${corpus.max_seq_length}",
        validation_fraction="${corpus.validation_fraction}",
        split=split,
        stride=None,
    )


dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_nlp_train_loader)(dataset=[_text("train")], num_workers=0)
dataloader.test = [LazyCall(build_nlp_test_loader)(dataset=_text("validation"), num_workers=0)]
