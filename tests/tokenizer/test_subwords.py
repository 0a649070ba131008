import copy
import json
import pickle

import pytest
from tokenizers import Tokenizer

from libai.config import LazyCall, LazyConfig, instantiate
from libai.errors import ConfigError, DataError, HubError, HubUnreachableError
from libai.hub import load_tokenizer
from libai.tokenizer import (
    BertTokenizer,
    ByteTokenizer,
    CharTokenizer,
    GPT2Tokenizer,
    RobertaTokenizer,
    T5Tokenizer,
)
from tests.logs import logged
from tests.tokenizer.vocabularies import WORDS, write_bpe, write_sentencepiece, write_words

FACES = {
    BertTokenizer: lambda folder: [write_words(folder)],
    GPT2Tokenizer: write_bpe,
    RobertaTokenizer: write_bpe,
    T5Tokenizer: lambda folder: [write_sentencepiece(folder)],
}


@pytest.mark.parametrize(
    "face, text, ids, framed, pair, types, decoded",
    [
        (
            BertTokenizer,
            "The Cafés你 [MASK] dog.",
            [5, 8, 7, 10, 4, 1, 9],
            "2 A 3",
            "2 A 3 A 3",
            (9, 8),
            "the cafes 你.",
        ),
        (GPT2Tokenizer, "ab ab a<|endoftext|>", [7, 8, 6, 4, 10], "10 A", "10 A 10 A", (6, 6), "ab ab a"),
        (RobertaTokenizer, "ab <mask> abz", [7, 9, 8, 3], "0 A 2", "0 A 2 2 A 2", (12, 0), "ab ab"),
        (T5Tokenizer, " the  cats <extra_id_0>", [4, 5, 6, 106], "A 1", "A 1 A 1", (10, 0), "the cats"),
    ],
)
def test_ids_frames_and_text(tmp_path, face, text, ids, framed, pair, types, decoded):
    files = FACES[face](tmp_path)
    expand = lambda frame: [i for word in frame.split() for i in (ids if word == "A" else [int(word)])]
    plain, framing = face(*files), face(*files, add_bos_token=True)
    assert plain.encode(text) == plain.convert_tokens_to_ids(plain.tokenize(text)) == ids
    assert framing.encode(text) == expand(framed)
    assert framing.build_inputs_with_special_tokens(ids, ids) == expand(pair)
    inputs = (framing if face is GPT2Tokenizer else plain).encode_inputs(text, text)
    assert inputs["input_ids"] == expand(pair) and inputs["tokentype_ids"] == [0] * types[0] + [1] * types[1]
    assert plain.decode(ids, skip_special_tokens=True) == decoded
    with pytest.raises(DataError, match="outside the"):
        plain.decode([len(plain)])


def test_truncation_and_padding_are_the_librarys(tmp_path):
    tokenizer = BertTokenizer(write_words(tmp_path))
    reference = copy.deepcopy(tokenizer.backend)
    for length in range(5, 12):
        reference.enable_truncation(length)
        reference.enable_padding(length=length)
        for texts in [["the " * a, "cat " * b][: 1 + bool(b)] for a in range(1, 11) for b in range(11)]:
            expected = reference.encode(*texts)
            assert tokenizer.encode_inputs(*texts, max_length=length, pad=True) == dict(
                input_ids=expected.ids,
                attention_mask=expected.attention_mask,
                tokentype_ids=expected.type_ids,
            )
    with pytest.raises(ConfigError, match="max_length=4 leaves no room"):
        tokenizer.encode_inputs("the", "cat", max_length=4)
    with pytest.raises(ConfigError, match="pad_token"):
        ByteTokenizer().encode_inputs("a", max_length=4, pad=True)


def test_a_corpus_has_no_special_tokens_and_a_subclass_has_its_way(tmp_path):
    class Reversed(RobertaTokenizer):
        def _tokenize(self, text):
            return super()._tokenize(text[::-1])

    tokenizer = RobertaTokenizer(*write_bpe(tmp_path), add_bos_token=True)
    assert [ids.tolist() for ids in tokenizer.encode_documents(["<s>ab", ""])] == [[11, 13, 12, 7], []]
    assert tokenizer.encode("<s>") == [0, 0, 2]
    with pytest.raises(DataError, match="not valid Unicode"):
        tokenizer.encode_documents(["a", "\ud800"])
    changed = Reversed(*write_bpe(tmp_path))
    assert changed.encode("ba") == changed.encode_documents(["ba"])[0].tolist() == [7]


def test_berts_options(tmp_path):
    words = write_words(tmp_path)
    assert BertTokenizer(words, do_lower_case=False).encode("The the") == [11, 5]
    assert BertTokenizer(words, never_split=["a.b"]).encode("a.b cat.") == [12, 6, 9]
    assert BertTokenizer(words, do_basic_tokenize=False).encode("The a.b cat.") == [11, 12, 1]
    assert BertTokenizer(words).fingerprint != BertTokenizer(words, do_lower_case=False).fingerprint
    with logged() as records:
        BertTokenizer(words, do_lowercase=False)
    assert "ignores the keywords do_lowercase" in str(records)


@pytest.mark.parametrize("face", FACES)
def test_copies_and_saved_folders_give_the_same_ids(tmp_path, face):
    options = dict(do_lower_case=False) if face is BertTokenizer else {}
    made = face(*FACES[face](tmp_path), **options)
    size, text = len(made), "The cats<new> ab<eod>"
    assert made.add_tokens(["<new>"]) == made.add_special_tokens({"eod_token": "<eod>"}) == 1
    assert made.get_added_vocab() == {"<new>": size, "<eod>": size + 1} and len(made.get_vocab()) == size + 2
    made.save_pretrained(folder := tmp_path / "saved")
    copies = [copy.deepcopy(made), pickle.loads(pickle.dumps(made)), face.from_pretrained(folder)]
    assert {each.fingerprint for each in copies} == {made.fingerprint}
    LazyConfig.save({"it": LazyCall(load_tokenizer)(name_or_folder=str(folder))}, tmp_path / "a.yaml")
    loaded = instantiate(LazyConfig.load(tmp_path / "a.yaml").it)
    loaded.save_pretrained(tmp_path / "again")
    for each in *copies, loaded, load_tokenizer(tmp_path / "again"):
        assert each.encode_inputs(text, text) == made.encode_inputs(text, text)
        assert each.special_tokens_map == made.special_tokens_map and each.eod_token_id == size + 1
    if face is BertTokenizer:  # the case must survive a reader that has only vocab.txt
        assert face.from_pretrained(tmp_path / "again").encode(text) == made.encode(text)


@pytest.mark.parametrize(
    "tokenizer", [ByteTokenizer(eos_token="<e>"), CharTokenizer(characters="a é\n\0你😀<e>")]
)
def test_plain_tokenizers_are_saved_for_other_libraries_too(tmp_path, tokenizer):
    text = " a é\n\n\0你😀<e>"
    tokenizer.save_pretrained(tmp_path)
    ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert ids == tokenizer.encode(text) == type(tokenizer).from_pretrained(tmp_path).encode(text)
    assert load_tokenizer(tmp_path).decode(ids) == text


def test_a_folder_as_transformers_saves_it(tmp_path):
    write_words(tmp_path)
    settings = dict(
        tokenizer_class="DistilBertTokenizer",
        do_lower_case=False,
        padding_side="right",
        mask_token={"content": "<m>", "lstrip": False},
        added_tokens_decoder={"0": {"content": "[PAD]"}, "13": {"content": "<m>"}, "14": {"content": "dog"}},
    )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path, eos_token="<e>")
    assert tokenizer.encode("The <m> dog<e>") == [2, 11, 13, 14, 15, 3] and tokenizer.mask_token_id == 13


@pytest.mark.parametrize("lower, word", [(True, "the"), (False, "The")])
def test_berts_config_wins_over_its_tokenizer_json(tmp_path, lower, word):
    write_words(tmp_path)
    BertTokenizer(tmp_path / "vocab.txt", do_lower_case=not lower).backend.save(
        str(tmp_path / "tokenizer.json")
    )
    settings = dict(tokenizer_class="BertTokenizer", do_lower_case=lower)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).tokenize("The") == [word]


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", " \r")])
def test_a_vocabulary_as_editors_save_it(tmp_path, encoding, newline):
    (path := tmp_path / "words").write_bytes((newline.join(WORDS) + 2 * newline).encode(encoding))
    assert BertTokenizer(path).get_vocab() == {token: index for index, token in enumerate(WORDS)}


@pytest.mark.parametrize(
    "face, name, content, message",
    [
        (BertTokenizer, "vocab.txt", b"[UNK]\n\na", "Line 2 .* is not one token"),
        (BertTokenizer, "vocab.txt", b"[UNK]\na\na", "Line 3 .* repeats line 2"),
        (BertTokenizer, "vocab.txt", b"a", r"no line '\[UNK\]'"),
        (GPT2Tokenizer, "vocab.json", b'{"a": 0,', "vocab.json: .* line 1"),
        (GPT2Tokenizer, "vocab.json", b'{"a": 0, "b": 2}', "ids from 0 up"),
        (GPT2Tokenizer, "merges.txt", b"a b\nb a", "Line 2 .* belong together"),
        (GPT2Tokenizer, "merges.txt", b"", "cut short"),
        (T5Tokenizer, "spiece.model", b"not a model", "not a SentencePiece model"),
    ],
)
def test_bad_files_are_named(tmp_path, face, name, content, message):
    files = FACES[face](tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        face(*files)


def test_missing_and_foreign_files_are_named(tmp_path):
    with pytest.raises(HubError, match="has no tokenizer"):
        load_tokenizer(tmp_path)
    with pytest.raises(DataError, match="no vocabulary file at"):
        BertTokenizer(tmp_path / "vocab.txt")
    with pytest.raises(DataError, match="has no vocab.txt.*load_tokenizer"):
        BertTokenizer.from_pretrained("bert-base-uncased")
    with pytest.raises(DataError, match="not of T5's kind"):
        T5Tokenizer(write_sentencepiece(tmp_path, trainer=b"\x18\x02"))  # a BPE model
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(DataError, match="Cannot read .*tokenizer.json"):
        load_tokenizer(tmp_path)


def test_a_published_tokenizer():
    try:
        tokenizer = load_tokenizer("FacebookAI/roberta-base")
    except HubUnreachableError as error:
        pytest.skip(str(error))
    assert tokenizer.encode("Hello world") == [0, 31414, 232, 2]  # the example in transformers' manual
    assert (tokenizer.pad_token_id, tokenizer.mask_token_id, len(tokenizer)) == (1, 50264, 50265)
