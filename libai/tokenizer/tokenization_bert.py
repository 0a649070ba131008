"""BERT's WordPiece, from a `vocab.txt`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from libai.errors import ConfigError, DataError
from libai.tokenizer.fast import FastTokenizer
from libai.tokenizer.vocabulary_files import read_token_lines
from libai.utils.text_files import PathLike


class BertTokenizer(FastTokenizer):
    """With `add_bos_token`, `encode` gives `[CLS] A [SEP]`, or `[CLS] A [SEP] B [SEP]` for a pair."""

    vocab_files_names = {"vocab_file": "vocab.txt"}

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
        if do_chinese_wwm:
            raise ConfigError(
                "do_chinese_wwm=True is not available: LiBai has no Chinese word segmenter. Set it to False, "
                "which treats each character as a word."
            )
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
