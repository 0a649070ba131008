"""T5's unigram tokenizer, from a SentencePiece `spiece.model`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from libai.errors import DataError
from libai.tokenizer.fast import FastTokenizer
from libai.tokenizer.vocabulary_files import read_sentencepiece
from libai.utils.text_files import PathLike


class T5Tokenizer(FastTokenizer):
    """With `add_bos_token`, `encode` ends each text with `eos_token`.

    The `extra_ids` sentinels end the vocabulary, `<extra_id_0>` last, and are additional special tokens.
    """

    vocab_files_names = {"vocab_file": "spiece.model"}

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


def sentinel_tokens(count: int) -> list[str]:
    return [f"<extra_id_{index}>" for index in range(count)]
