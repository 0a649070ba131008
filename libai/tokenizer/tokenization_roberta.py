"""RoBERTa's tokenizer: GPT-2's kind of vocabulary, with other special tokens."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, processors

from libai.tokenizer.fast import FastTokenizer
from libai.tokenizer.tokenization_gpt2 import byte_level_bpe
from libai.utils.text_files import PathLike

VOCAB_FILES_NAMES = {"vocab_file": "vocab.json", "merges_file": "merges.txt"}


class RobertaTokenizer(FastTokenizer):
    """With `add_bos_token`, `encode` gives `<s> A </s>`, or `<s> A </s> </s> B </s>` for a pair."""

    vocab_files_names = VOCAB_FILES_NAMES

    def __init__(
        self,
        vocab_file: PathLike,
        merges_file: PathLike,
        errors: str = "replace",
        bos_token: str = "<s>",
        eos_token: str = "</s>",
        sep_token: str = "</s>",
        cls_token: str = "<s>",
        unk_token: str = "<unk>",
        pad_token: str = "<pad>",
        mask_token: str = "<mask>",
        add_bos_token: bool = False,
        add_prefix_space: bool = False,
        **kwargs: Any,
    ) -> None:
        backend = byte_level_bpe(vocab_file, merges_file, errors, unk_token, add_prefix_space)
        # The mask stands for a word, and a word's token includes the space before it.
        backend.add_special_tokens([AddedToken(mask_token, lstrip=True, special=True)])
        super().__init__(
            backend,
            add_bos_token,
            bos_token=bos_token,
            eos_token=eos_token,
            sep_token=sep_token,
            cls_token=cls_token,
            unk_token=unk_token,
            pad_token=pad_token,
            mask_token=mask_token,
            **kwargs,
        )
        self._frame_with(
            processors.RobertaProcessing((sep_token, self._id(sep_token)), (cls_token, self._id(cls_token)))
        )
