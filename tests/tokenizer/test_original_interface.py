"""What tokenizers and configs that were written for the original LiBai rely on."""

import copy
import sys
from pathlib import Path

import pytest

from libai.config import get_config
from libai.errors import ConfigError, DataError
from libai.tokenizer import BertTokenizer, GPT2Tokenizer, T5Tokenizer, build_tokenizer, tokenization_bert
from libai.tokenizer.tokenization_base import PreTrainedTokenizer
from libai.utils import distributed as dist
from tests.logs import logged
from tests.tokenizer.vocabularies import write_bpe, write_chinese, write_sentencepiece, write_words


class Letters(PreTrainedTokenizer):
    """It passes a name where `verbose` is, and keeps its special tokens in three different ways."""

    def __init__(self, **kwargs):
        self._eos_token = "c"
        super().__init__("Letters", **kwargs)
        self.pad_token_id = 25
        self._additional_special_tokens = ["x", "y"]

    vocab_size = 26

    @property
    def bos_token(self):
        return self._bos_token

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token) - ord("a")

    def _convert_id_to_token(self, index):
        return chr(index + ord("a"))


def test_the_base_class_accepts_what_subclasses_do():
    with logged() as log:
        made = Letters(bos_token="b", do_lower_case=True)
    assert log == ["Letters ignores the keywords do_lower_case."]
    for tokenizer in made, copy.deepcopy(made):
        assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (1, 2, 25)
        assert tokenizer.additional_special_tokens_ids == [23, 24] and tokenizer.verbose == "Letters"
        assert tokenizer.decode(tokenizer.encode("bdxe"), skip_special_tokens=True) == "d e"
    assert made.convert_tokens_to_ids([["a", "b"], ["c"]]) == [[0, 1], [2]]


def test_convert_to_tensors_is_the_last_step_of_encode():
    class Padding(Letters):
        def convert_to_tensors(self, token_ids, return_tensors=None, is_global=False):
            rows = [row + [self.pad_token_id] * (2 - len(row)) for row in token_ids]
            return super().convert_to_tensors(rows, return_tensors, is_global)

    assert Padding().encode(["ab", "c"], "np").tolist() == [[0, 1], [2, 25]]
    place = dict(placement=dist.get_layer_placement(0), sbp=dist.get_nd_sbp(dist.get_hidden_sbp() * 2))
    tensor = Letters().encode(["ab", "cd"], return_tensors="of", is_global=True, **place)
    assert tensor.is_global and dist.tton(tensor).tolist() == [[0, 1], [2, 3]]


def test_vocabularies_are_saved_under_a_prefix(tmp_path):
    (out := tmp_path / "out").mkdir()
    made = BertTokenizer(write_words(tmp_path)), GPT2Tokenizer(*write_bpe(tmp_path))
    for tokenizer in (*made, T5Tokenizer(write_sentencepiece(tmp_path))):
        files = tokenizer.save_vocabulary(out, filename_prefix="my")
        assert [Path(file).name for file in files] == [
            f"my-{x}" for x in tokenizer.vocab_files_names.values()
        ]
        assert type(tokenizer)(*files).get_vocab() == tokenizer.get_vocab()
    assert tokenization_bert.VOCAB_FILES_NAMES == {"vocab_file": "vocab.txt"}


def test_chinese_words(tmp_path, monkeypatch):
    vocab = write_chinese(tmp_path)
    marking, plain = BertTokenizer(vocab, do_chinese_wwm=True), BertTokenizer(vocab)
    # jieba's HMM would join the last two characters, which are no word of its dictionary.
    text = "我喜欢北京，Cats[MASK]北 京，杭研"
    expected = ["我", "喜", "##欢", "北", "##京", "，", "cat", "##s", "[MASK]", "北", "京", "，", "杭", "研"]
    assert marking.tokenize(text) == expected
    assert plain.tokenize(text) == [token if token == "##s" else token.lstrip("#") for token in expected]
    assert marking.convert_ids_to_tokens(marking.encode_documents(["[MASK]北京"])[0])[-2:] == ["北", "##京"]
    assert marking.fingerprint != plain.fingerprint
    marking.save_pretrained(tmp_path / "saved")
    assert BertTokenizer.from_pretrained(tmp_path / "saved").tokenize(text) == expected

    monkeypatch.setitem(sys.modules, "jieba", None)
    assert marking.tokenize("cats") == ["cat", "##s"]
    with pytest.raises(ConfigError, match="do_chinese_wwm=True needs LiBai's `chinese` extra"):
        marking.tokenize(text)


def test_t5s_data_config_takes_either_kind_of_vocabulary(tmp_path):
    section = get_config("common/data/t5_dataset.py").tokenization
    section.tokenizer.vocab_file = str(pieces := write_sentencepiece(tmp_path))
    assert build_tokenizer(section).fingerprint == T5Tokenizer(pieces).fingerprint

    section.tokenizer.vocab_file = str(words := write_words(tmp_path))
    tokenizer, size = build_tokenizer(section), len(BertTokenizer(words))
    assert type(tokenizer) is BertTokenizer and (tokenizer.bos_token, tokenizer.eos_token) == (
        "[BOS]",
        "[EOS]",
    )
    assert tokenizer.additional_special_tokens == [f"<extra_id_{i}>" for i in range(100)]
    assert tokenizer.additional_special_tokens_ids == list(range(size + 2, size + 102))


def test_start_and_end_tokens_can_be_assigned():
    made = Letters(bos_token="b")
    assert (made.start_token_id, made.end_token_id) == (1, 2)
    made.start_token, made.end_token = "d", "e"
    assert (made.start_token_id, made.end_token_id) == (3, 4)


def test_is_global_without_tensors_warns_and_a_batch_is_not_decoded():
    with logged() as log:
        assert Letters().encode("ab", is_global=True) == [0, 1]
    assert log == ["is_global has no effect, because return_tensors is not 'of'."]
    with pytest.raises(DataError, match="one row at a time"):
        Letters().decode([[0, 1]])
