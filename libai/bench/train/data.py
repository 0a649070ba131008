"""A job's data sets: random tokens, token files or text, cut into samples for the model's task."""

import tempfile
from typing import Any

import numpy as np

from libai.bench.train.job import MOCK, is_token_prefix
from libai.data.data_utils.indexed_dataset import IndexedDataset, make_builder
from libai.data.datasets import BertDataset, GPT2Dataset, T5Dataset, TextDataset
from libai.data.structures import UNSCORED, Instance, instance_from_arrays
from libai.data.token_cache import load_tokens
from libai.runtime import flow

CAUSAL, MASKED, MASKED_PAIRS, SPANS = "causal", "masked", "masked_pairs", "spans"
_HIDDEN_SHARE = 0.15


def decoder_length(length: int) -> int:
    """Room for the spans that T5 hides: 128 at its usual length of 512."""
    return min(length, max(8, length // 4))


class MockDataset(flow.utils.data.Dataset):
    """Uniformly random tokens in a task's fields. No model can do better on them than ln(vocab_size)."""

    deterministic = True

    def __init__(self, task: str, length: int, vocab_size: int, size: int, seed: list[int]) -> None:
        self.task, self.length, self.vocab_size, self.size, self.seed = task, length, vocab_size, size, seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Instance:
        random = np.random.default_rng([*self.seed, index])
        ids, labels = random.integers(self.vocab_size, size=(2, self.length))
        if self.task == CAUSAL:
            return instance_from_arrays(dict(input_ids=ids), dict(labels=np.append(ids[1:], labels[0])))
        if self.task == SPANS:
            target = labels[: decoder_length(self.length)]
            inputs = dict(encoder_input_ids=ids, decoder_input_ids=np.append(0, target[:-1]))
            return instance_from_arrays(inputs, dict(lm_labels=target))
        labels[random.permutation(self.length)[max(1, round(_HIDDEN_SHARE * self.length)) :]] = UNSCORED
        order = dict(ns_labels=np.array(random.integers(2))) if self.task == MASKED_PAIRS else {}
        return instance_from_arrays(dict(input_ids=ids), dict(lm_labels=labels, **order))


def build_dataset(
    source: str,
    task: str,
    length: int,
    part: int,
    vocab_size: int | None = None,
    batches: int = 0,
    batch_size: int = 0,
    tokenizer: Any = None,
    seed: int = 0,
) -> Any:
    """`part` is 0 for training, 1 for validation and 2 for testing. Only mock data needs the three sizes."""
    if source == MOCK:
        assert vocab_size is not None
        return MockDataset(task, length, vocab_size, batches * batch_size, [seed, part])
    if is_token_prefix(source):
        files = IndexedDataset(source)
    elif task == CAUSAL:
        return TextDataset(source, tokenizer, length, "validation" if part else "train", int(part > 0))
    else:
        files = _as_token_files(source, tokenizer)
    shared: dict[str, Any] = dict(name=task, tokenizer=tokenizer, data_prefix=None, indexed_dataset=files)
    shared.update(max_num_samples=None, max_seq_length=length, seed=seed)
    if task == CAUSAL:
        return GPT2Dataset(**shared)
    if task == SPANS:
        short = decoder_length(length)
        return T5Dataset(**shared, masked_lm_prob=_HIDDEN_SHARE, max_seq_length_dec=short, full_masks=False)
    return BertDataset(**shared, mask_lm_prob=_HIDDEN_SHARE, binary_head=task == MASKED_PAIRS)


def _as_token_files(path: str, tokenizer: Any) -> IndexedDataset:
    """The text as one document. The files stay mapped after their folder is gone."""
    ids, step = load_tokens(path, tokenizer).ids, 1 << 24
    with tempfile.TemporaryDirectory() as scratch:
        builder = make_builder(f"{scratch}/text.bin", vocab_size=len(tokenizer))
        for start in range(0, len(ids), step):
            builder.add_item(ids[start : start + step])
        builder.end_document()
        builder.finalize(f"{scratch}/text.idx")
        files = IndexedDataset(f"{scratch}/text")
    files.prefix = path  # for messages
    return files
