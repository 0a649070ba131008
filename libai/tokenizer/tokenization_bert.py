"""BERT's WordPiece, from a `vocab.txt`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from libai.errors import DataError
from libai.tokenizer import chinese
from libai.tokenizer.fast import FastTokenizer
from libai.tokenizer.vocabulary_files import read_token_lines
from libai.utils.text_files import PathLike

VOCAB_FILES_NAMES = {"vocab_file": "vocab.txt"}


class BertTokenizer(FastTokenizer):
    """With `add_bos_token`, `encode` gives `[CLS] A [SEP]`, or `[CLS] A [SEP] B [SEP]` for a pair.

    With `do_chinese_wwm`, each Chinese character x that continues a word becomes `##x`, so that `BertDataset`
    masks whole words. That needs the `chinese` extra.
    """

    vocab_files_names = VOCAB_FILES_NAMES
    do_chinese_wwm = False

    def __init__(
        self,
        vocab_file: PathLike,
        do_lower_case: bool = True,
        do_basic_tokenize: bool = True,
        never_split: Iterable[str] | None = None,
        unk_token: str = "[UNK]",
        sep_token: str = "[SEP]",
        pad_token: str = "[PAD]",
        cls_token: str = "[CLS]",
        mask_token: str = "[MASK]",
        tokenize_chinese_chars: bool = True,
        do_chinese_wwm: bool = False,
        add_bos_token: bool = False,
        strip_accents: bool | None = None,
        **kwargs: Any,
    ) -> None:
        vocab, whole = read_token_lines(vocab_file), list(never_split or ())
        if missing := [token for token in (unk_token, *whole) if token not in vocab]:
            raise DataError(
                f"{vocab_file} has no line {missing[0]!r}. It must hold unk_token and each of never_split."
            )
        backend = Tokenizer(models.WordPiece(vocab, unk_token=unk_token))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        if do_basic_tokenize:
            backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            backend.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=tokenize_chinese_chars,
                strip_accents=strip_accents,
                lowercase=do_lower_case,
            )
        backend.decoder = decoders.WordPiece()
        backend.add_tokens([AddedToken(token, single_word=True, normalized=False) for token in whole])
        super().__init__(
            backend,
            add_bos_token,
            unk_token=unk_token,
            sep_token=sep_token,
            pad_token=pad_token,
            cls_token=cls_token,
            mask_token=mask_token,
            **kwargs,
        )
        self._frame_with(
            processors.BertProcessing((sep_token, self._id(sep_token)), (cls_token, self._id(cls_token)))
        )
        if do_chinese_wwm:  # an attribute on every tokenizer would change the fingerprints of cached data
            self.do_chinese_wwm = True

    @cached_property
    def vocab(self) -> dict[str, int]:
        """The id of each line of `vocab_file`."""
        return self.backend.get_vocab(with_added_tokens=False)

    @cached_property
    def ids_to_tokens(self) -> dict[int, str]:
        return {index: token for token, index in self.vocab.items()}

    @cached_property
    def _continuations(self) -> dict[int, int]:
        return chinese.continuation_ids(self.vocab)

    def _run(self, texts: Sequence[str], find_special_tokens: bool = True) -> list[list[int]]:
        rows = super()._run(texts, find_special_tokens)
        for text, ids in zip(texts, rows, strict=True):
            if self.do_chinese_wwm and (inside := chinese.inside_words(text)):
                self.backend.encode_special_tokens = not find_special_tokens
                offsets = self.backend.encode(text, add_special_tokens=False).offsets
                self.backend.encode_special_tokens = False
                for place, (start, _) in enumerate(offsets):
                    if start in inside:
                        ids[place] = self._continuations.get(ids[place], ids[place])
        return rows
