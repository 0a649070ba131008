"""The data sets on token files. Every token of these corpora is distinct, so a sample shows where it came from."""

import itertools
from collections import Counter

import numpy as np
import pytest

from libai.data import build_nlp_train_loader, build_nlp_train_val_test_loader, fingerprint, seek
from libai.data.data_utils import get_indexed_dataset
from libai.data.datasets import BertDataset, GPT2Dataset, RobertaDataset, T5Dataset, WikiTextDataset
from libai.errors import ConfigError, DataError
from libai.tokenizer import BertTokenizer, ByteTokenizer
from tests.data.token_files import write

PAD, CLS, SEP, MASK, FIRST, END = 0, 2, 3, 4, 20, 4020
SENTINELS = list(range(5, FIRST))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Ids that leave 1 when divided by 4 continue a word."""
    sentinels = [f"<{i}>" for i in SENTINELS]
    words = [f"{'##' * (i % 4 == 1)}w{i}" for i in range(FIRST, END)]
    path = tmp_path_factory.mktemp("vocab") / "vocab.txt"
    path.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sentinels, *words]))
    return BertTokenizer(path, additional_special_tokens=sentinels)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """40 documents of 10 sentences of 10 tokens."""
    return write(tmp_path_factory.mktemp("tokens") / "a", np.arange(FIRST, END).reshape(40, 10, 10))


def fields(sample):
    return {name: value.tensor.numpy() for name, value in sample.get_fields().items()}


def samples(dataset):
    return [fields(dataset[i]) for i in range(len(dataset))]


def column(loader, name, batches=None):
    return [row for batch in itertools.islice(loader, batches) for row in fields(batch)[name].tolist()]


def gpt(prefix, length=8, count=None, seed=1, tokenizer=None):
    return GPT2Dataset("gpt", tokenizer, prefix, None, count, length, seed)


def bert(tokenizer, prefix, count=None, **options):
    return BertDataset("bert", tokenizer, None, prefix, count, 0.15, 63, **options)


def test_gpt_scores_each_token_once_in_an_order_from_the_seed(prefix):
    rows = samples(gpt(prefix))
    assert all((row["labels"] == row["input_ids"] + 1).all() for row in rows)
    starts = [row["input_ids"][0] for row in rows]
    assert starts != sorted(starts) == list(range(FIRST, END - 8, 8))
    first = lambda **options: [row["input_ids"][0] for row in samples(gpt(prefix, **options))]
    assert first(count=5) == starts[:5] != first(count=5, seed=2)
    assert first(count=len(rows) + 2) == starts + starts[:2]


def test_splits_fall_between_documents_and_weights_are_honoured(prefix, tmp_path):
    small = write(tmp_path / "b", np.arange(5000, 5100).reshape(4, 1, 25))
    train, validation, test = build_nlp_train_val_test_loader(
        [gpt(prefix, 24), gpt(small, 24, count=7)], [[36, 3, 1], [3, 1, 0]], [1, 3], None, 4, 4, num_workers=0
    )
    epoch = column(train, "labels", len(train.dataset) // 4)
    assert Counter(row[0] >= 5000 for row in epoch) == {False: 149, True: 447}
    assert {i for row in epoch for i in row} == {*range(21, 21 + 149 * 24), *range(5001, 5073)}
    assert sorted(sum(column(validation, "labels"), [])) == [*range(3621, 3621 + 288), *range(5076, 5100)]
    assert sorted(sum(column(test, "labels"), [])) == list(range(3921, 3921 + 96))
    assert (validation.name, test.name) == ("validation", "test")


def test_set_doc_idx_chooses_the_documents(prefix):
    data = get_indexed_dataset(prefix, "mmap", True)
    data.set_doc_idx(data.get_doc_idx()[2:4])
    (row,) = samples(GPT2Dataset("gpt", None, prefix, data, None, 99))
    assert row["input_ids"].tolist() == list(range(220, 319))


def test_bert_samples(tokenizer, prefix):
    seen, fates, swaps = [], Counter(), []
    for row in samples(bert(tokenizer, prefix, count=400)):
        ids, labels, scored = row["input_ids"], row["lm_labels"], row["loss_mask"]
        true, length = np.where(scored, labels, ids), row["attention_mask"].sum()
        middle, last = np.flatnonzero(true == SEP)
        assert true[0] == CLS and last == length - 1 and (true[length:] == PAD).all()
        assert row["tokentype_ids"].tolist() == [0] * (middle + 1) + [1] * (last - middle) + [0] * (
            63 - length
        )
        a, b = true[1:middle].tolist(), true[middle + 1 : last].tolist()
        a, b = (b, a) if row["ns_labels"] else (a, b)
        assert a + b == list(range(a[0], b[-1] + 1)) and b[0] % 10 == 0
        assert (a[0] - FIRST) // 100 == (b[-1] - FIRST) // 100
        chosen = set(labels[scored])
        assert (labels[~scored] == -100).all() and chosen <= {*a, *b}
        assert len(chosen) == round(0.15 * len(a + b))
        assert all((i in chosen) == (i - 1 in chosen) for i in a[1:] + b[1:] if i % 4 == 1)
        fates.update(np.where(ids == MASK, "mask", np.where(ids == labels, "kept", "other"))[scored])
        assert (ids[scored & (ids != MASK)] >= FIRST).all()
        seen += a + b
        swaps.append(row["ns_labels"])
    assert Counter(seen) == dict.fromkeys(range(FIRST, END), 5)
    shares = [fates[name] / fates.total() for name in ("mask", "kept", "other")]
    np.testing.assert_allclose(shares, [0.8, 0.1, 0.1], atol=0.025)
    assert 0.42 < np.mean(swaps) < 0.58


def test_roberta_and_short_samples(tokenizer, prefix):
    rows = samples(RobertaDataset("roberta", tokenizer, None, prefix, None, 0.15, 102, short_seq_prob=0.5))
    assert list(rows[0]) == ["input_ids", "attention_mask", "tokentype_ids", "lm_labels", "loss_mask"]
    assert all((row["input_ids"] == SEP).sum() == 1 and not row["tokentype_ids"].any() for row in rows)
    assert 10 < sum(row["attention_mask"].all() for row in rows) < 30


def test_masks_are_new_in_each_epoch_and_the_same_after_a_resume(tokenizer, prefix):
    def loader(size, workers=0):
        return build_nlp_train_loader([bert(tokenizer, prefix, 4)] * 2, size, num_workers=workers)[0]

    whole = column(loader(24), "input_ids", 1)
    assert len(set(map(tuple, whole))) == 12
    assert set(map(tuple, whole[:8])) == {
        tuple(row["input_ids"]) for row in samples(bert(tokenizer, prefix, 4))
    }
    seek(resumed := loader(3, workers=2), 6)
    assert column(resumed, "input_ids", 6) == whole[6:]


@pytest.mark.parametrize(
    "share, encoder, decoder", [(0.15, 64, 24), (0.5, 64, 12), (0.9, 3, 3), (0.15, 128, 64)]
)
def test_t5_targets_restore_the_text(tokenizer, prefix, share, encoder, decoder):
    seen = []
    data = get_indexed_dataset(prefix)
    data.set_doc_idx(data.doc_idx[:3])
    dataset = T5Dataset("t5", tokenizer, data, prefix, None, share, encoder, decoder, 0.0, 1)
    for row in samples(dataset):
        source = row["encoder_input_ids"][row["encoder_input_ids"] != PAD].tolist()
        target = row["lm_labels"][row["loss_mask"]].tolist()
        assert row["decoder_input_ids"][: len(target)].tolist() == [PAD, *target[:-1]]
        keys, queries = np.arange(encoder) < len(source), np.arange(decoder) < len(target)
        assert (row["encoder_attn_mask"] == keys[:, None] & keys).all()
        assert (row["encoder_decoder_attn_mask"] == queries[:, None] & keys).all()
        assert (row["decoder_attn_mask"] == queries[:, None] & np.tri(decoder, dtype=bool)).all()
        assert source.pop() == target.pop() == SEP
        spans = {}
        for token in target:
            spans.setdefault(token, []) if token < FIRST else spans[max(spans)].append(token)
        assert list(spans) == SENTINELS[: len(spans)] == [i for i in source if i < FIRST] and all(
            spans.values()
        )
        text = [i for token in source for i in spans.get(token, [token])]
        assert text == list(range(text[0], text[-1] + 1))
        assert abs(len(target) - len(spans) - share * len(text)) <= 1
        seen += text
    assert sorted(seen) == list(range(FIRST, FIRST + 200))


def test_mistakes_are_named(tokenizer, prefix):
    with pytest.raises(DataError, match="outside the tokenizer's vocabulary .256."):
        samples(gpt(prefix, tokenizer=ByteTokenizer()))
    with pytest.raises(DataError, match="4,000 tokens, too few"):
        gpt(prefix, length=4000)
    with pytest.raises(ConfigError, match="needs a cls_token, but ByteTokenizer has none"):
        bert(ByteTokenizer(), prefix)
    with pytest.raises(ConfigError, match="masking_style='t5'"):
        bert(tokenizer, prefix, masking_style="t5")
    with pytest.raises(ConfigError, match="masked_lm_prob=15"):
        T5Dataset("t5", tokenizer, None, prefix, None, 15, 64, 24)
    with pytest.raises(ConfigError, match="needs sentinel tokens"):
        T5Dataset("t5", ByteTokenizer(pad_token="<p>", eos_token="<e>"), None, prefix, None, 0.15, 64, 24)


def test_fingerprint_follows_the_tokens(tmp_path):
    prints = [
        fingerprint(gpt(write(tmp_path / name, [[[1, 2, last]]]), 2))
        for name, last in zip("abc", (3, 3, 4), strict=True)
    ]
    assert prints[0] == prints[1] != prints[2]


def test_wikitext_is_joined_and_scored_as_in_the_guide(tmp_path):
    (tmp_path / "wiki").write_bytes(b" \r\n a \r\n \r\n b \r\n")
    rows, text = samples(WikiTextDataset(tmp_path / "wiki", ByteTokenizer(), 6)), b"\n\n a \n\n\n\n\n b \n"
    assert [bytes(row["labels"][row["labels"] >= 0].tolist()) for row in rows] == [
        text[1:6],
        text[7:12],
        text[13:],
    ]
    assert bytes(rows[1]["input_ids"].tolist()) == text[6:12]
