import csv
import io
import json
import logging

import numpy as np
import pytest

from libai.data import build_nlp_test_loader, trim_padding
from libai.data.datasets import LabelledTextDataset, read_label_names
from libai.errors import ConfigError, DataError
from libai.tokenizer import BertTokenizer, ByteTokenizer
from tests.logs import logged

ROWS = [('a "good", fine film', "pos"), ("caf\xe9; dull\u2028twice", "neg"), ("two\nlines\tand a tab", "pos")]
TEXTS = [(text,) for text, _ in ROWS]


def delimited(separator=",", header=("text", "label"), rows=ROWS, **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows])
    return stream.getvalue()


def json_lines(**options):
    return "".join(json.dumps({"text": t, "id": 1, "label": x}, **options) + "\n" for t, x in ROWS)


@pytest.fixture
def load(tmp_path):
    def load(content, name="rows.tsv", tokenizer=None, **options):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if not options.get("regression") and "label_names" not in options:
            options["label_names"] = read_label_names(path, options.get("columns"), options.get("quoted"))
        return LabelledTextDataset(path, tokenizer or ByteTokenizer(), **options)

    return load


SAVED = {
    "plain.csv": delimited(),
    "pandas.tsv": delimited("\t"),
    "all_quoted.tsv": delimited("\t", quoting=csv.QUOTE_ALL),
    "excel.csv": "\ufeffsep=;\r\n" + delimited(";").replace("\n", "\r\n") + ";\r\n;\r\n",
    "unicode_text.txt": delimited("\t").encode("utf-16"),
    "old_mac.csv": delimited().replace("\n", "\r").rstrip(),
    "title.csv": 'Reviews, "2024\n\n' + delimited(header=(" TEXT", "Label ")),
    "reordered.csv": delimited(header=("", "label", "text", ""), rows=[(7, x, t, "") for t, x in ROWS]),
    "joined.csv": delimited(rows=ROWS[:1]) + "\n\ufeff" + delimited(rows=ROWS[1:]),
    "cases.csv": delimited(rows=[*ROWS[:2], (ROWS[2][0], " P\uff2fS")]),
    "lines.jsonl": json_lines(),
    "raw.jsonl": "\ufeff" + json_lines(ensure_ascii=False).replace("\n", "\r\n\r\n"),
    "indented.txt": json_lines(indent=2),
    "array.json": json.dumps([{"Text": t, "label": x} for t, x in ROWS], indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_rows(load, name):
    data = load(SAVED[name], name)
    assert (data.texts, data.labels.tolist(), data.label_names) == (TEXTS, [1, 0, 1], ["neg", "pos"])


def test_parquet(load, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def saved(labels):
        columns = {"idx": [1, 2, 3], "sentence": [text for text, _ in ROWS], "label": labels}
        parquet.write_table(pyarrow.table(columns), tmp_path / "saved")
        return (tmp_path / "saved").read_bytes()

    for labels in [1, 0, 1], [1.0, 0.0, 1.0], [True, False, True], pyarrow.array("bab").dictionary_encode():
        data = load(saved(labels), "rows.parquet")
        assert (data.texts, data.labels.tolist()) == (TEXTS, [1, 0, 1])
    with pytest.raises(DataError, match="rows.parquet, row 2: the label is missing"):
        load(saved([1, None, 0]), "rows.parquet")
    with pytest.raises(DataError, match="not a whole Parquet file"):
        load(saved([1, 0, 1])[:-20], "rows.parquet")


OPEN, CLOSED = '" Go , he said', 'and went "'
GLUE = {
    "SST-2": "sentence\tlabel\n{0} \t1\n{1}\t0\n",
    "CoLA": "gj04\t1\t\t{0}\ngj04\t0\t*\t{1}\n",
    "MRPC": "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t{0}\tx\n0\t9\t10\t{1}\ty\n",
    "QQP": "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\t{0}\tx\t1\n1\t3\t4\t{1}\ty\t0\n",
    "QNLI": "index\tquestion\tsentence\tlabel\n0\t{0}\tx\tnot_entailment\n1\t{1}\ty\tentailment\n",
    "MNLI": "sentence1\tsentence2\tlabel1\tgold_label\n{0}\tx\tentailment\tneutral\n{1}\ty\tneutral\tentailment\n",
}


@pytest.mark.parametrize("task", GLUE)
def test_stray_quotes_in_glue_files_swallow_no_rows(load, task):
    data = load(GLUE[task].format(OPEN, CLOSED))
    width = 1 if task in ("SST-2", "CoLA") else 2
    assert data.texts == [(OPEN, "x")[:width], (CLOSED, "y")[:width]]
    assert data.labels.tolist() == [1, 0]


def test_columns_by_name_or_number_and_forced_quoting(load):
    assert load("stars,title,body\n5,a,b\n1,c,\n", columns=["Title", "body", "stars"]).texts == [
        ("a", "b"),
        ("c", ""),
    ]
    assert load('1;"a;b"\n0;c\n', columns=[1, 0]).texts == [("a;b",), ("c",)]
    assert load('text\tlabel\n"a"\t0\n', quoted=False).texts == [('"a"',)]


def test_numbers_sort_by_value_and_a_test_set_may_lack_a_class(load):
    train = load("text,label\na,10\nb,2.0\nc,-1\nd,2\n")
    assert (train.label_names, train.labels.tolist()) == (["-1", "2", "10"], [2, 1, 0, 1])
    assert load("text,label\na,10.0\n", label_names=train.label_names).labels.tolist() == [2]
    assert load("text,label\na,3\nb,1.0\n", label_names=None).labels.tolist() == [3, 1]
    scores = load("sentence1;sentence2;score\na;b;3,5\nc;d;-1e-1\n", regression=True)
    assert [scores[i].labels.tensor.item() for i in range(2)] == pytest.approx([3.5, -0.1])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('text,label\n"a\nb",1\nc,d,0\n', {}, "line 4: the row has 3 cells"),
        ("text\tlabel\n\na\t1\nb\n", {}, "line 4: the row has 1 cells"),
        ('text,label\na,1\n"b,0\nc,1\n', {}, "line 3: a quoted cell does not end"),
        ("text,label\na,1\nb,\n", {}, "line 3: the label is missing"),
        ("text,label\na,yes\nb,N/A\n", {}, "line 3: the label is missing"),
        ("text,label\na,1\n ,0\n", {}, "line 3: there is no text"),
        ("text,label\na,1\nb,0\nc,one\n", {}, "line 4: the label is 'one', but the others are numbers"),
        ("text,label\na,1\nb,1\nTotal,2\n", {}, "line 4: this is the sum"),
        ("text,label\na,1\nb,0.5\n", {}, "line 3: .*regression=True"),
        ("text;label\na;1,234\n", {"regression": True}, "line 2: the label '1,234' is not a plain number"),
        ("text,label\na,pos\nb,mixed\n", {"label_names": ["neg", "pos"]}, "line 3: the label 'mixed'"),
        ("text,label\na,1\nb,0\n", {"columns": [0, 1]}, "line 1: the label is 'label'"),
        ('{"text": "a", "label": 1}\n\n{"text": "b"}\n', {}, "line 3: the row has"),
        ('{"text": "a", "label": 1}\n{"text": "b", "la\n', {}, "line 2: this is not JSON"),
        ('{"text": ["a"], "label": 1}\n', {}, "line 1: 'text' holds a list"),
        ('{"text": "\\ud83d", "label": 1}\n', {}, "line 1: .*surrogate"),
        ('[{"text": "a", "label": 1},\n', {}, "does not close"),
        ("review,stars\na,1\n", {}, "usual columns.*review,stars"),
        ("text,label,label\na,1,0\n", {}, "2 columns called 'label'"),
        ("text,label\n", {}, "has no rows"),
        ("text,label\ncaf\xe9,1\n".encode("cp1252"), {}, "not valid UTF-8"),
        (b"PK\3\4\0\0", {}, "workbook"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(load, content, options, message):
    with pytest.raises(DataError, match=f"rows.tsv.*{message}"):
        load(content, **options)


def test_words_are_not_numbered_from_one_file_alone_and_a_lone_label_gets_a_warning(load):
    with pytest.raises(ConfigError, match=r"label_names, such as \['neg', 'pos'\]"):
        load(delimited(), label_names=None)
    with logged(logging.WARNING) as lines:
        load("text,label\n" + "a,good\nb,bad\n" * 20 + "c,godo\n")
    assert "line 42: the label 'godo'" in lines[0] and "a slip for 'good'" in lines[0]


def test_max_rows_spreads_over_a_sorted_file(load):
    data = load("text,label\n" + "a,0\n" * 50 + "b,1\n" * 50, max_rows=4)
    assert data.labels.tolist() == [0, 0, 1, 1]


def test_max_rows_says_when_it_loses_a_class(load):
    with logged(logging.WARNING) as lines:
        load("text,label\n" + "a,0\nb,1\n" * 50, max_rows=50)
    assert len(lines) == 1 and "keeps no row" in lines[0] and "label '1'" in lines[0]


def test_a_json_row_with_two_labels_is_refused(load):
    with pytest.raises(DataError, match="line 2: .*a key twice"):
        load('{"text": "a", "label": 0}\n{"text": "b", "label": 0, "label": 1}\n')


def test_pairs_are_framed_cut_and_padded_to_the_batch(load, tmp_path):
    (vocabulary := tmp_path / "vocab.txt").write_text("[UNK]\n[PAD]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    content = f"sentence1,sentence2,label\na a,b,0\na,b b,1\n{'a ' * 40},b b,1\n"
    data = load(content, tokenizer=BertTokenizer(str(vocabulary)), max_seq_length=20)
    with logged(logging.WARNING) as lines:
        short, long = build_nlp_test_loader(data, 2, num_workers=0, collate_fn=trim_padding)
    assert {name: field.tensor.tolist() for name, field in short.get_fields().items()} == {
        "input_ids": [[2, 5, 5, 3, 6, 3, 1, 1], [2, 5, 3, 6, 6, 3, 1, 1]],
        "attention_mask": [[1] * 6 + [0] * 2] * 2,
        "tokentype_ids": [[0, 0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1, 0, 0]],
        "labels": [0, 1],
    }
    assert np.array_equal(long.input_ids.tensor.numpy(), [[2, *[5] * 15, 3, 6, 6, 3]])
    assert "their ends are cut" in lines[0]
