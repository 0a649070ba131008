"""What the trainer and the loaders hand to a config's data sets."""

import logging

import numpy as np
import pytest
from omegaconf import OmegaConf

from libai.config import LazyCall, LazyConfig, get_config
from libai.data import build_nlp_test_loader, build_nlp_train_loader, build_nlp_train_val_test_loader
from libai.data.data_utils import get_indexed_dataset
from libai.data.datasets import BertDataset, GPT2Dataset
from libai.engine import DefaultTrainer
from libai.errors import ConfigError
from libai.runtime import flow
from libai.scheduler import WarmupCosineLR
from libai.tokenizer import BertTokenizer, CharTokenizer
from tests.data.token_files import write
from tests.logs import logged
from tests.tokenizer.vocabularies import write_chinese


class Tokenized:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        raise NotImplementedError


class PassesItUp(Tokenized):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class Counted(Tokenized):
    def __init__(self, indexed_dataset, max_num_samples):
        self.documents, self.count = indexed_dataset.get_doc_idx().tolist(), max_num_samples

    def __len__(self):
        return self.count


def config(**dataloader):
    cfg = get_config("common/train.py")
    cfg.train.update(train_iter=5, train_micro_batch_size=2, global_batch_size=2, test_micro_batch_size=3)
    cfg.train.evaluation.eval_iter = 2
    cfg.tokenization = dict(tokenizer=LazyCall(CharTokenizer)(characters="ab"))
    cfg.dataloader = dataloader
    return cfg


def test_the_runs_tokenizer_replaces_a_data_sets_own():
    copied = LazyCall(Tokenized)(tokenizer=LazyCall(CharTokenizer)(characters="ab"))
    cfg = config(
        train=LazyCall(build_nlp_train_loader)(dataset=[copied]),
        test=[LazyCall(build_nlp_test_loader)(dataset=one) for one in (copied, LazyCall(PassesItUp)())],
    )

    def vocabularies(*overrides):
        tokenizer = DefaultTrainer.build_tokenizer(LazyConfig.apply_overrides(cfg, list(overrides)))
        before = OmegaConf.to_container(cfg)
        with logged(logging.WARNING) as warnings:
            loaders = [DefaultTrainer.build_train_loader(cfg, tokenizer)[0]]
            loaders += DefaultTrainer.build_test_loader(cfg, tokenizer)
        assert OmegaConf.to_container(cfg) == before
        return [loader.dataset.tokenizer.characters for loader in loaders], len(warnings)

    assert vocabularies() == (["ab"] * 3, 0)
    assert vocabularies("tokenization.tokenizer.characters=xyz") == (["xyz"] * 3, 2)
    assert vocabularies("tokenization.keep_dataset_tokenizers=True") == (["ab", "ab", "xyz"], 0)


def test_the_loader_supplies_max_num_samples(tmp_path):
    prefix = write(tmp_path / "a", np.zeros((10, 1, 9), int).tolist())
    tokens = LazyCall(get_indexed_dataset)(data_prefix=prefix, data_impl="mmap", skip_warmup=True)

    def parts(dataset):
        loader = LazyCall(build_nlp_train_val_test_loader)(
            dataset=[dataset], splits=[[6, 3, 1]], weights=[1.0], train_val_test_num_samples=None
        )
        return [each.dataset for each in DefaultTrainer.build_train_loader(config(train=loader), "tokenizer")]

    ours = LazyCall(GPT2Dataset)(name="gpt", data_prefix=prefix, indexed_dataset=tokens, max_seq_length=4)
    assert [len(part) for part in parts(ours)] == [13, 6, 2]
    theirs = LazyCall(Counted)(indexed_dataset=tokens)
    assert [(part.documents, len(part)) for part in parts(theirs)] == [
        ([0, 1, 2, 3, 4, 5, 6], 10),
        ([6, 7, 8, 9], 6),
        ([9, 10], 6),
    ]
    with pytest.raises(ConfigError, match=r"dataset\[0\] needs max_num_samples"):
        build_nlp_train_val_test_loader([theirs], [[6, 3, 1]], None, None, 2, 2)


def test_chinese_words_are_masked_whole_and_read_as_plain_characters(tmp_path):
    tokenizer = BertTokenizer(write_chinese(tmp_path), do_chinese_wwm=True)
    texts = dict(chinese="我喜欢北京，cats" * 5, english="cats，" * 13)
    prefixes = {name: write(tmp_path / name, [[tokenizer.encode(text)]]) for name, text in texts.items()}

    def tokens(text, style, field):
        data = BertDataset("bert", tokenizer, None, prefixes[text], 60, 0.3, 42, 0, 1, False, style)
        rows = (data[index].get(field).tensor.numpy() for index in range(len(data)))
        return [tokenizer.convert_ids_to_tokens(row.clip(0)) for row in rows]

    labels = tokens("chinese", "bert-cn-wwm", "lm_labels")
    assert labels == tokens("chinese", "bert", "lm_labels")
    assert all(row.count("北") == row.count("##京") for row in labels) and "##京" in sum(labels, [])
    plain = [
        [x if x == "##s" else x.lstrip("#") for x in row] for row in tokens("chinese", "bert", "input_ids")
    ]
    assert tokens("chinese", "bert-cn-wwm", "input_ids") == plain
    assert tokens("english", "bert-cn-wwm", "input_ids") == tokens("english", "bert", "input_ids")


def test_a_builder_that_passes_its_keywords_on_gets_the_runs_values():
    def passing_on(dataset, **kwargs):
        return build_nlp_train_loader(dataset, num_workers=0, **kwargs)

    def refusing(dataset, **kwargs):
        return build_nlp_train_loader(dataset, train_batch_size=1, num_workers=0, **kwargs)

    for builder, size in (passing_on, 2), (refusing, 1):
        cfg = config(train=LazyCall(builder)(dataset=[LazyCall(Tokenized)(tokenizer=None)]))
        assert DefaultTrainer.build_train_loader(cfg)[0].batch_size == size


def test_a_schedule_that_passes_its_keywords_on_gets_the_runs_length():
    def rates(schedule):
        cfg = config()
        cfg.train.update(warmup_ratio=0.4, scheduler=None)
        cfg.train.scheduler = schedule
        with logged(logging.WARNING) as warnings:
            DefaultTrainer.auto_scale_hyperparams(cfg, None)
        optimizer = flow.optim.SGD(flow.nn.Linear(1, 1).parameters(), lr=1.0)
        scheduler, found = DefaultTrainer.build_lr_scheduler(cfg, optimizer), []
        for _ in range(5):
            found.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
        return found, " ".join(warnings)

    usual, warnings = rates(LazyCall(WarmupCosineLR)(warmup_factor=0.0))
    assert usual[0] == 0 and not warnings
    assert rates(LazyCall(lambda **kwargs: WarmupCosineLR(**kwargs))(warmup_factor=0.0))[0] == usual
    cold, warnings = rates(LazyCall(WarmupCosineLR)(warmup_factor=0.0, warmup_iter=0))
    assert cold[0] == 1 and "own warmup_iter=0 is used, not the run's 2" in warnings
