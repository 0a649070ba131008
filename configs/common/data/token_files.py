"""The sections that the pre-training data configs share."""

from omegaconf import OmegaConf

from libai.config import LazyCall
from libai.data import build_nlp_test_loader, build_nlp_train_val_test_loader
from libai.data.data_utils import get_indexed_dataset


def tokenization_with(tokenizer):
    section = OmegaConf.create(dict(append_eod=False, make_vocab_size_divisible_by=128))
    section.tokenizer = tokenizer
    return section


def dataloader_with(dataset_class, name, **settings):
    """Training, validation and test parts of one pair of token files, and an optional test set of its own."""

    def dataset(**values):
        # The trainer adds the tokenizer, and the seed of the training data.
        files = LazyCall(get_indexed_dataset)(
            data_prefix="${..data_prefix}", data_impl="mmap", skip_warmup=True
        )
        return LazyCall(dataset_class)(
            name=name, data_prefix=None, indexed_dataset=files, max_num_samples=None, seed=1234, **values
        )

    section = OmegaConf.create()
    section.train = LazyCall(build_nlp_train_val_test_loader)(
        dataset=[dataset(**settings)],
        splits=[[949, 50, 1]],
        weights=[1.0],
        train_val_test_num_samples=None,
        num_workers=0,
    )
    # Left out of the run until it has a data_prefix.
    as_in_training = {key: f"${{....train.dataset[0].{key}}}" for key in settings}
    section.test = [LazyCall(build_nlp_test_loader)(dataset=dataset(**as_in_training), num_workers=0)]
    return section
