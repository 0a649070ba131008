import codecs
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from libai.config import LazyConfig, instantiate
from libai.data import fingerprint
from libai.data.datasets import TextDataset
from libai.errors import ConfigError, DataError
from libai.tokenizer import ByteTokenizer, CharTokenizer, build_tokenizer

TEXT = "Naïve café, 你好 😀\nsecond line\n\nthe end of the text\n"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIBAI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, tokenizer=None):
    return TextDataset(path, tokenizer or ByteTokenizer(), 4, "all")


def fields(dataset):
    return [np.array([s.get(name).tensor.numpy() for s in dataset]) for name in ("input_ids", "labels")]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_way_of_saving_gives_the_clean_tokens(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr("libai.utils.text_files._PIECE", 7)  # cuts fall inside characters and CRLF
    mark = "\ufeff" if encoding.startswith("utf-16") else ""
    path = save(tmp_path / "a.txt", (mark + TEXT.replace("\n", newline)).encode(encoding))
    assert bytes(read(path).tokens) == TEXT.encode()
    assert fingerprint(read(path)) == fingerprint(read(save(tmp_path / "clean.txt", TEXT)))
    assert CharTokenizer(path).characters == "".join(sorted(set(TEXT)))


@pytest.mark.parametrize(
    "content, message",
    [
        ("é".encode() * 10 + b"caf\xe9 au lait", r"a\.txt is not valid UTF-8: byte 0xe9 at offset 23"),
        (codecs.BOM_UTF8 + b"abcdef\xe4\xbd", "offset 9"),
        (TEXT.encode("utf-16-le"), r"a\.txt has NUL bytes.*UTF-16 without"),
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b"x", "has 1 of its 1 tokens"),
    ],
)
def test_unusable_files_are_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr("libai.utils.text_files._PIECE", 7)
    with pytest.raises(DataError, match=message):
        read(save(tmp_path / "a.txt", content))


def test_bad_paths_and_arguments_are_named(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="no text file or folder at .*absent"):
        read(tmp_path / "absent")
    with pytest.raises(DataError, match="holds no text files"):
        read(tmp_path)
    path = save(tmp_path / "a.txt", TEXT)
    with pytest.raises(DataError, match=r"In .*a\.txt: The character 'ï' \(U\+00EF\)"):
        read(path, CharTokenizer(characters="Na"))
    with pytest.raises(DataError, match="needs 129.*lower max_seq_length"):
        TextDataset(path, ByteTokenizer(), 128)
    for bad in [dict(split="val"), dict(stride=0), dict(validation_fraction=10), dict(stride=5, split="all")]:
        with pytest.raises(ConfigError, match=f"{next(iter(bad))}="):
            TextDataset(path, ByteTokenizer(), 4, **bad)
    monkeypatch.setenv("LIBAI_CACHE", str(path))
    with pytest.raises(DataError, match="Set LIBAI_CACHE"):
        read(path)


def test_a_folder_is_read_in_order_without_what_is_not_text(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("libai.utils.text_files.logger.handlers", [caplog.handler])
    root = tmp_path / "texts"
    files = {"c": "three", "b/x": "two\n", "a": "one", "b/empty": "", "b/logo.png": b"\x89PNG\0"}
    for name, content in {**files, ".git/x": "no", ".hidden": "no", "__pycache__/x": "no"}.items():
        save(root / name, content)
    (root / "b" / "loop").symlink_to(root)
    assert bytes(read(root).tokens) == b"one\ntwo\nthree"
    assert "logo.png" in caplog.text
    tokenizer = build_tokenizer(dict(tokenizer=ByteTokenizer(eos_token="<e>"), append_eod=True))
    assert tokenizer.decode(read(root, tokenizer).tokens) == "one\n<e>two\n<e>three<e>"


@pytest.mark.parametrize("size", [20, 49, 50, 51, 97])
@pytest.mark.parametrize("length, stride", [(8, None), (8, 1), (8, 3), (1, None)])
def test_windows(tmp_path, size, length, stride):
    text = np.arange(20, 20 + size)  # each token names its place
    path, cut = save(tmp_path / "a.txt", bytes(text.tolist())), size // 2
    inputs, labels = fields(TextDataset(path, ByteTokenizer(), length, "train", 0.5, stride))
    windows = np.lib.stride_tricks.sliding_window_view(text[:cut], length + 1)[:: stride or length]
    assert np.array_equal(inputs, windows[:, :-1]) and np.array_equal(labels, windows[:, 1:])

    inputs, labels = fields(TextDataset(path, ByteTokenizer(), length, "validation", 0.5, stride))
    scored = labels != -100
    assert labels[scored].tolist() == text[cut + 1 :].tolist()
    assert np.array_equal(inputs[scored] + 1, labels[scored]) and scored.any(axis=1).all()


def test_the_split_is_nanogpts(tmp_path):
    path = save(tmp_path / "a.txt", "x" * 1_115_394)
    sizes = [len(TextDataset(path, ByteTokenizer(), 64, split).tokens) for split in ("train", "validation")]
    assert sizes == [1_003_854, 111_540]


def test_the_cache_is_reused_and_follows_text_and_tokenizer(tmp_path, cache):
    path = save(tmp_path / "a.txt", "abcabc")
    read(path)
    (file,) = cache.glob("*.tokens")
    before = file.stat().st_mtime_ns
    read(save(tmp_path / "copy.txt", "abcabc"))
    assert list(cache.glob("*.tokens")) == [file] and file.stat().st_mtime_ns == before
    assert bytes(read(save(path, "abcabd")).tokens) == b"abcabd"
    assert read(path, CharTokenizer(path)).tokens.tolist() == [0, 1, 2, 0, 1, 3]
    wide = CharTokenizer(characters="".join(map(chr, range(1000))))
    assert read(save(path, "aβγ"), wide).tokens.tolist() == [97, 946, 947]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b[:8] + b"\7" + b[9:]],
    ids=["empty", "short", "flipped", "version"],
)
def test_a_damaged_cache_is_rebuilt(tmp_path, cache, damage):
    path = save(tmp_path / "a.txt", TEXT)
    read(path)
    (file,) = cache.glob("*.tokens")
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert bytes(read(path).tokens) == TEXT.encode()
    assert file.read_bytes() == whole


def test_many_readers_build_a_large_corpus_once_in_flat_memory(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("libai.utils.text_files._PIECE", 1 << 16)
    text = TEXT.encode() * 300_000
    path, encoded = save(tmp_path / "a.txt", text), []

    class Counting(ByteTokenizer):
        def encode_corpus(self, text):
            encoded.append(len(text))
            return super().encode_corpus(text)

    tracemalloc.start()
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda _: read(path, Counting()), range(3)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 2
    assert sum(encoded) < 1.1 * len(TEXT) * 300_000
    assert all(dataset.tokens.tobytes() == text for dataset in datasets)


@pytest.mark.parametrize("own_text", [False, True])
def test_the_shared_config_follows_corpus(tmp_path, own_text):
    cfg = LazyConfig.load(str(Path(__file__).parents[2] / "configs/common/data/text.py"))
    overrides = [f"corpus.path={save(tmp_path / 'my.txt', 'z' * 200)}"] if own_text else []
    LazyConfig.apply_overrides(cfg, [*overrides, "corpus.max_seq_length=8"])
    tokenizer = build_tokenizer(cfg.tokenization)
    cfg.dataloader.train.dataset[0].tokenizer = cfg.dataloader.test[0].dataset.tokenizer = tokenizer
    train = instantiate(cfg.dataloader.train, train_batch_size=2, _recursive_=False)[0]
    test = instantiate(cfg.dataloader.test[0], test_batch_size=2, _recursive_=False)
    for loader in train, test:
        batch = next(iter(loader))
        assert batch.labels.tensor.shape == (2, 8) and batch.labels.placement_idx == -1
        assert (tokenizer.decode(batch.input_ids.tensor[0]) == "z" * 8) == own_text
    assert own_text or "statement" in tokenizer.decode(train.dataset.tokens[:1000])
