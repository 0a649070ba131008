"""Megatron's .bin and .idx, against bytes packed here from the format's description."""

import copy
import random
import struct

import numpy as np
import oneflow as flow
import pytest

from libai.data.data_utils import get_indexed_dataset, index_format
from libai.data.data_utils.indexed_dataset import make_builder
from libai.errors import ConfigError, DataError
from tests.data.token_files import read, write

DOCUMENTS = [[[1, 2, 3], [4, 5]], [[6]]]


def index(code=8, sizes=(3, 2, 1), starts=(0, 6, 10), docs=(0, 2, 3), version=1, count=None):
    n, d = len(sizes), len(docs)
    values = version, code, n if count is None else count, d, *sizes, *starts, *docs
    return b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{n}i{n}q{d}q", *values)


TOKENS = struct.pack("<6H", *range(1, 7))
OLD_INDEX = b"TNTIDX\0\0" + struct.pack("<20q", 1, 4, 4, 3, 3, 3, 0, 1, 2, 3, 0, 3, 5, 6, 3, 2, 1, 0, 2, 3)
OLD_TOKENS = struct.pack("<6i", *range(1, 7))


def place(folder, idx, tokens=TOKENS):
    (folder / "a.idx").write_bytes(idx)
    (folder / "a.bin").write_bytes(tokens)
    return folder / "a"


@pytest.mark.parametrize("impl, idx, tokens", [("mmap", index(), TOKENS), ("lazy", OLD_INDEX, OLD_TOKENS)])
def test_the_builder_writes_megatrons_bytes(tmp_path, impl, idx, tokens):
    builder = make_builder(tmp_path / "a.bin", impl, vocab_size=65499)
    builder.add_item(flow.tensor([1, 2, 3]))
    builder.add_item(np.array([4, 5]))
    builder.end_document()
    builder.add_item([6])
    assert not list(tmp_path.glob("a.bin"))
    builder.finalize(tmp_path / "a.idx")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"a.idx": idx, "a.bin": tokens}
    assert read(tmp_path / "a") == DOCUMENTS


def test_what_megatron_may_also_write(tmp_path):
    assert read(place(tmp_path, index() + bytes(3))) == DOCUMENTS  # multimodal
    assert read(place(tmp_path, index(docs=[0]))) == [[[1, 2, 3]], [[4, 5]], [[6]]]  # no end_document
    assert read(place(tmp_path, index(4, starts=(0, 12, 20)), OLD_TOKENS)) == DOCUMENTS
    empty = index(sizes=(0, 6, 0), starts=(0, 0, 12), docs=(0, 0, 2, 3))
    assert read(place(tmp_path, empty)) == [[], [[], [1, 2, 3, 4, 5, 6]], [[]]]
    assert read(place(tmp_path, index(sizes=(), starts=(), docs=[0]), b"")) == []


def test_reading(tmp_path):
    data = get_indexed_dataset(f"{place(tmp_path, index())}.bin", "mmap", False)
    assert (len(data), data.sizes.tolist(), data[-1].tolist()) == (3, [3, 2, 1], [6])
    assert (data.get(0, 1).tolist(), data.get(0, 1, 1).tolist()) == ([2, 3], [2])
    with pytest.raises(IndexError):
        data.get(0, 2, 2)
    data.set_doc_idx(data.get_doc_idx()[1:])
    twin = copy.deepcopy(data)
    assert twin.doc_idx.tolist() == [2, 3] and not twin.tokens.flags.owndata


@pytest.mark.parametrize("impl", ["mmap", "cached"])
def test_merging_in_small_blocks(tmp_path, monkeypatch, impl):
    monkeypatch.setattr(index_format, "_BLOCK", 2)
    builder = make_builder(tmp_path / "all.bin", impl, vocab_size=65500)
    builder.add_item([70000])
    for _ in range(2):
        builder.merge_file_(write(tmp_path / "a", DOCUMENTS))
    builder.finalize(tmp_path / "all.idx")
    assert read(tmp_path / "all") == [[[70000]], *DOCUMENTS, *DOCUMENTS]


def test_starts_beyond_32_bits(tmp_path):
    with (tmp_path / "a.idx").open("wb") as stream:
        sizes = np.array([2**31 - 1, 2**31 - 1, 1], np.int32)
        index_format.write_index(stream, np.dtype("<u2"), sizes, np.array([0, 3]), old=False)
    found = index_format.read_index(np.fromfile(tmp_path / "a.idx", np.uint8))
    assert (found.starts.tolist(), found.num_tokens) == ([0, 2**32 - 2, 2**33 - 4], 2**32 - 1)


@pytest.mark.parametrize(
    "idx, tokens, message",
    [
        (b"", TOKENS, "a.idx is cut short"),
        (b"version https://git-lfs", TOKENS, "not a Megatron index"),
        (index()[:-1], TOKENS, "has 93 bytes, but the 3 sequences and 2 documents that it claims take 94"),
        (index(count=2**63), TOKENS, "9,223,372,036,854,775,808 sequences"),
        (index(version=2), TOKENS, "version 2"),
        (index(code=6), TOKENS, "no integer type"),
        (index(sizes=(3, -2, 5), starts=(0, 6, 2)), TOKENS, "sequence 1 an impossible"),
        (index(starts=(0, 6, 2**40)), TOKENS, "sequence 2 an impossible"),
        (index(docs=(0, 4, 3)), TOKENS, "document boundaries"),
        (index(docs=()), TOKENS, "document boundaries"),
        (index(), TOKENS[:-2], "a.bin has 10 bytes, but .*a.idx describes 12"),
        (index(), TOKENS * 2, "a.bin has 24 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, idx, tokens, message):
    with pytest.raises(DataError, match=message):
        get_indexed_dataset(place(tmp_path, idx, tokens))


def test_a_changed_index_is_refused_or_gives_the_same_sequences(tmp_path):
    rng = random.Random(0)
    for _ in range(400):
        idx, tokens = rng.choice([(index(), TOKENS), (OLD_INDEX, OLD_TOKENS)])
        at, changed = rng.randrange(len(idx)), bytearray(idx)
        changed[at : at + rng.choice([0, 1, 1, 1, 8])] = rng.choice(
            [rng.randbytes(1), b"\0", b"\xff" * 8, b""]
        )
        try:
            found = read(place(tmp_path, changed, tokens))
        except DataError:
            continue
        assert sum(found, []) == sum(DOCUMENTS, [])


def test_mistakes_are_named(tmp_path):
    write(tmp_path / "web_text_document", DOCUMENTS)
    for prefix in (tmp_path / "web", tmp_path):
        with pytest.raises(DataError, match="no token file .* Did you mean data_prefix=.*/web_text_document"):
            get_indexed_dataset(prefix)
    with pytest.raises(ConfigError, match="data_impl='map'"):
        get_indexed_dataset(tmp_path, "map")
    with pytest.raises(DataError, match="fit uint16, .* to 65536"):
        write(tmp_path / "b", [[[65536]]])
    with pytest.raises(DataError, match="Cannot write"):
        make_builder(tmp_path / "web_text_document.bin" / "c.bin")
