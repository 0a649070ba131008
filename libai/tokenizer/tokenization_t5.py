"""T5's unigram tokenizer, from a SentencePiece `spiece.model`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from libai.errors import DataError
from libai.tokenizer.fast import FastTokenizer
from libai.tokenizer.tokenization_bert import BertTokenizer
from libai.tokenizer.vocabulary_files import read_sentencepiece
from libai.utils.text_files import PathLike

VOCAB_FILES_NAMES = {"vocab_file": "spiece.model"}


class T5Tokenizer(FastTokenizer):
    """With `add_bos_token`, `encode` ends each text with `eos_token`.

    The `extra_ids` sentinels end the vocabulary, `<extra_id_0>` last, and are additional special tokens.
    """

    vocab_files_names = VOCAB_FILES_NAMES

    def __init__(
        self,
        vocab_file: PathLike,
        eos_token: str = "</s>",
        unk_token: str = "<unk>",
        pad_token: str = "<pad>",
        extra_ids: int = 100,
        additional_special_tokens: Iterable[str] | None = None,
        add_bos_token: bool = False,
        **kwargs: Any,
    ) -> None:
        pieces, rules = read_sentencepiece(vocab_file)
        ids = {text: index for index, (text, _) in enumerate(pieces)}
        if unk_token not in ids:
            raise DataError(f"{vocab_file} has no piece {unk_token!r}. Set unk_token to its unknown piece.")
        sentinels = sentinel_tokens(extra_ids)
        pieces += [(token, 0.0) for token in reversed(sentinels) if token not in ids]
        backend = Tokenizer(models.Unigram(pieces, ids[unk_token], False))
        if rules:
            backend.normalizer = normalizers.Precompiled(rules)
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        backend.decoder = decoders.Metaspace()
        super().__init__(
            backend,
            add_bos_token,
            eos_token=eos_token,
            unk_token=unk_token,
            pad_token=pad_token,
            additional_special_tokens=[*sentinels, *(additional_special_tokens or ())],
            **kwargs,
        )
        end = {"id": "end", "ids": [self.eos_token_id], "tokens": [eos_token]}
        self._frame_with(processors.TemplateProcessing("$A end", "$A end $B end", [end]))


def t5_tokenizer(
    vocab_file: PathLike,
    extra_ids: int = 100,
    do_lower_case: bool | None = None,
    do_chinese_wwm: bool | None = None,
    bos_token: str | None = None,
    eos_token: str | None = None,
    unk_token: str | None = None,
    pad_token: str | None = None,
    additional_special_tokens: Iterable[str] | None = None,
    add_bos_token: bool = False,
    **kwargs: Any,
) -> FastTokenizer:
    """A tokenizer with T5's sentinels: a `T5Tokenizer`, or for a `.txt` file a `BertTokenizer`.

    The second is what the original LiBai trains T5 with. It gains `[BOS]`, `[EOS]` and the sentinels, in that order.
    An argument that is None keeps the class's own default.
    """
    given = dict(
        do_lower_case=do_lower_case, do_chinese_wwm=do_chinese_wwm, bos_token=bos_token, eos_token=eos_token,
        unk_token=unk_token, pad_token=pad_token, add_bos_token=add_bos_token,
    )  # fmt: skip
    kwargs.update({name: value for name, value in given.items() if value is not None})
    if not str(vocab_file).lower().endswith(".txt"):
        return T5Tokenizer(
            vocab_file, extra_ids=extra_ids, additional_special_tokens=additional_special_tokens, **kwargs
        )
    extra = [*sentinel_tokens(extra_ids), *(additional_special_tokens or ())]
    kwargs = {"bos_token": "[BOS]", "eos_token": "[EOS]", **kwargs}
    return BertTokenizer(vocab_file, additional_special_tokens=extra, **kwargs)


def sentinel_tokens(count: int) -> list[str]:
    return [f"<extra_id_{index}>" for index in range(count)]
