import copy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from libai.config import LazyCall
from libai.errors import ConfigError, DataError
from libai.tokenizer import ByteTokenizer, CharTokenizer, PreTrainedTokenizer, build_tokenizer


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.sampled_from(["a", " ", ".", "n't", "\n", "é", "你", "😀", "\0"]), min_size=1).map("".join)
)
def test_bytes_and_characters_round_trip(text):
    alphabet = sorted(set(text))
    for tokenizer, ids, size in [
        (ByteTokenizer(), list(text.encode()), 256),
        (CharTokenizer(characters=text), list(map(alphabet.index, text)), len(alphabet)),
    ]:
        assert tokenizer.encode(text) == tokenizer.encode_corpus(text).tolist() == ids
        assert tokenizer.decode(ids) == text
        assert len(tokenizer) == len(tokenizer.get_vocab()) == size


def test_what_a_vocabulary_lacks():
    assert ByteTokenizer().decode([97, 0xE4]) == "a\ufffd"
    with pytest.raises(DataError, match="id 256 is outside the 256"):
        ByteTokenizer().decode([256])
    with pytest.raises(DataError, match="character 'z'"):
        CharTokenizer(characters="ab").encode("abz")
    assert CharTokenizer(characters="ab", unk_token="<u>").encode_corpus("azb").tolist() == [0, 2, 1]
    with pytest.raises(ConfigError, match="either a path or"):
        CharTokenizer("a.txt", "ab")
    with pytest.raises(ConfigError, match="eos_tokn"):
        ByteTokenizer(eos_tokn="x")


def test_tensors():
    tokenizer = ByteTokenizer()
    assert tokenizer.encode(["ab", "cd"], return_tensors="np").tolist() == [[97, 98], [99, 100]]
    ids = tokenizer.encode("ab", return_tensors="of", is_global=True)
    assert ids.is_global and tokenizer.decode(ids) == "ab"
    with pytest.raises(DataError, match=r"\[1, 2\] tokens"):
        tokenizer.encode(["a", "cd"], return_tensors="np")


def test_append_eod_takes_eos_then_pad():
    def build(**specials):
        return build_tokenizer(dict(tokenizer=LazyCall(ByteTokenizer)(**specials), append_eod=True))

    assert build(eos_token="<e>", pad_token="<p>").eod_token == "<e>"
    assert build(pad_token="<p>").eod_token_id == 256
    with pytest.raises(ConfigError, match="no eod, eos or pad"):
        build()


def test_special_tokens_are_plain_text_in_a_corpus():
    tokenizer = ByteTokenizer(eos_token="<e>")
    assert tokenizer.encode("a<e>") == [97, 256]
    assert tokenizer.encode_corpus("a<e>").tolist() == list(b"a<e>")
    tokenizer.add_tokens("ab")
    assert tokenizer.encode_corpus("cab").tolist() == [99, 257]


class Words(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "vocab.txt"}

    def __init__(self, vocab_file, lower=False, **special_tokens):
        super().__init__(**{"unk_token": "[UNK]", "cls_token": "[CLS]", **special_tokens})
        self.words, self.lower = Path(vocab_file).read_text().split(), lower

    @property
    def vocab_size(self):
        return len(self.words)

    def _tokenize(self, text):
        return (text.lower() if self.lower else text).split()

    def _convert_token_to_id(self, token):
        return self.words.index(token if token in self.words else self.unk_token)

    def _convert_id_to_token(self, index):
        return self.words[index]

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [self.cls_token_id, *token_ids_0]


def test_a_subclass_gets_the_whole_interface(tmp_path):
    (source := tmp_path / "words").write_text("[UNK] [CLS] hello world .")
    made = Words(source, True)
    assert made.add_tokens(["hello", "<new>"]) == made.add_special_tokens({"pad_token": "<pad>"}) == 1
    assert made.fingerprint != Words(source).fingerprint
    made.save_pretrained(tmp_path / "saved")
    source.unlink()
    for tokenizer in made, copy.deepcopy(made), Words.from_pretrained(tmp_path / "saved"):
        ids = tokenizer.encode("HELLO<new> moon world .<pad>")
        assert ids == [1, 2, 5, 0, 3, 4, 6]
        assert tokenizer.decode(ids) == "[CLS] hello <new> [UNK] world. <pad>"
        assert tokenizer.decode(ids, skip_special_tokens=True) == "hello <new> world."
        assert (len(tokenizer), tokenizer.padded_vocab_size(4), tokenizer.start_token_id) == (7, 8, 1)
        assert tokenizer.eos_token_id is None and tokenizer.fingerprint == made.fingerprint


def test_a_saved_char_tokenizer_needs_no_corpus(tmp_path):
    (corpus := tmp_path / "a.txt").write_text("cab")
    CharTokenizer(corpus, eos_token="<e>").save_pretrained(tmp_path / "saved")
    corpus.unlink()
    assert CharTokenizer.from_pretrained(tmp_path / "saved").encode("abc<e>") == [0, 1, 2, 3]
    with pytest.raises(DataError, match="holds no saved CharTokenizer"):
        CharTokenizer.from_pretrained(tmp_path)
