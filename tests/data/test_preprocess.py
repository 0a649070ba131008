import codecs
import json

import pytest

from libai.cli import main
from libai.data.data_utils import preprocess as pipeline
from libai.data.data_utils.corpus import split_sentences
from tests.data.token_files import read

TEXTS = ["Première ligne. Deux\u2028trois.", '"q" \\ 你好', "x"]
JSON_LINES = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in TEXTS)


def preprocess(folder, content, *flags, name="in.jsonl"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    paths = "--input", str(folder / name), "--output-prefix", str(folder / "out/a")
    return main(["preprocess", *paths, "--tokenizer-name", "ByteTokenizer", *flags])


def texts(folder, name="text_document"):
    return [[bytes(ids).decode() for ids in document] for document in read(folder / f"out/a_{name}")]


def outputs(folder):
    return {file.name: file.read_bytes() for file in (folder / "out").iterdir()}


@pytest.mark.parametrize(
    "name, content", [("in.jsonl", JSON_LINES), ("in", JSON_LINES), ("in.txt", "\n".join(TEXTS))]
)
def test_files_as_people_save_them(tmp_path, name, content):
    for saved in (
        content,
        codecs.BOM_UTF8 + content.replace("\n", "\r\n").encode(),
        content.replace("\n", "\r").encode("utf-16"),
        "\n \n" + content.replace("\n", "\n\n\ufeff") + "\x1a",
    ):
        assert preprocess(tmp_path, saved, name=name) == 0
        assert texts(tmp_path) == [[text] for text in TEXTS]


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("lines --keep-newlines", ["a\n", "b\n", "c\n"]),
        ("paragraphs", ["a\nb", "c"]),
        ("files", ["a\nb\n\n\nc\n"]),
    ],
)
def test_documents_of_plain_text(tmp_path, flags, expected):
    assert preprocess(tmp_path, "a\nb\n\n\nc\n", "--input-format", *flags.split()) == 0
    assert texts(tmp_path) == [[text] for text in expected]


def test_workers_and_job_sizes_do_not_change_the_bytes(tmp_path, monkeypatch, capsys):
    rows = [{"text": f"Row {i}. " + "It goes on. " * (i % 7), "title": f"t{i}" * (i % 2)} for i in range(90)]
    content, flags = "\n".join(map(json.dumps, rows)), ("--json-keys", "text", "title", "--split-sentences")
    assert preprocess(tmp_path, content, *flags) == 0
    assert "in 45 documents (45 without text were left out)" in capsys.readouterr().out
    first = outputs(tmp_path)
    monkeypatch.setattr(pipeline, "_JOB", 5)
    assert preprocess(tmp_path, content, *flags, "--workers", "3", "--log-interval", "4") == 0
    assert outputs(tmp_path) == first and len(first) == 4
    assert texts(tmp_path, "text_sentence")[2] == ["Row 2.", " It goes on.", " It goes on."]


def test_a_tokenizer_class_with_its_files(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nplay\n##ing\n.\n")
    flags = (
        "--tokenizer-name",
        "BertTokenizer",
        "--vocab-file",
        str(tmp_path / "vocab.txt"),
        "--do-lower-case",
    )
    assert (
        preprocess(tmp_path, '{"text": "Playing. Play."}', *flags, "--split-sentences", "--append-eod") == 0
    )
    assert read(tmp_path / "out/a_text_sentence") == [[[5, 6, 7], [5, 7, 0]]]


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"text": "cut', "line 4: this is not JSON"),
        (b'{"Text": "a"}', "line 4: there is no key 'text', only ['Text']"),
        (b'{"text": null}', "line 4: 'text' is null, not text"),
        (b'{"text": "a", "text": "b"}', "line 4: this cannot be read (an object has a key twice)"),
        (b'["a"]', "line 4: this is not a JSON object"),
        (b"[" * 5000, "line 4: this cannot be read"),
        (b'{"text": "\\ud83d"}', "line 4: "),
        (b'{"text": "caf\xe9"}', "in line 4"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_and_earlier_output_stays(tmp_path, capsys, line, message):
    preprocess(tmp_path, '{"text": "old"}')
    before = outputs(tmp_path)
    assert (
        preprocess(tmp_path, JSON_LINES.encode() + line + b"\n", "--workers", "2", "--log-interval", "1") != 0
    )
    error = capsys.readouterr().err
    assert message in error and "in.jsonl" in error and "Traceback" not in error
    assert outputs(tmp_path) == before


@pytest.mark.parametrize(
    "name, content, flags, message",
    [
        ("in.jsonl", "\n", "", "has no text"),
        ("in.csv", "text\na", "", "is a table"),
        ("in.txt", "a" * 99, "", "line 1: over 50 characters"),
        ("in.txt", "a\n" * 99, "--input-format files", "line 1: this document is over 50 characters"),
        ("in.txt", "a", "--append-eod", "--append-eod needs"),
        ("in.txt", "a", "--tokenizer-name GPT2Tokenizer", "needs --merges-file"),
        ("in.txt", "a", "--tokenizer-name BPETokenizer", "no tokenizer class"),
    ],
    ids=range(7),
)
def test_refusals(tmp_path, capsys, monkeypatch, name, content, flags, message):
    for module in ("utils.text_files", "data.data_utils.corpus"):
        monkeypatch.setattr(f"libai.{module}.MAX_LINE", 50)
    assert preprocess(tmp_path, content, *flags.split(), name=name) != 0
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_sentences():
    text = 'Dr. J. Lee paid 3.5 m. in all. "Why?" He left!\n\nA title\n你好。再见！\n'
    expected = ["Dr. J. Lee paid 3.5 m. in all.", ' "Why?"', " He left!", " A title", " 你好。", "再见！"]
    assert split_sentences(text) == expected
    assert "".join(split_sentences(text, keep_newlines=True)) == text
