"""GPT-2's byte-level BPE, from a `vocab.json` and a `merges.txt`."""

from __future__ import annotations

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from libai.errors import ConfigError
from libai.tokenizer.fast import FastTokenizer
from libai.tokenizer.vocabulary_files import read_merges, read_token_ids
from libai.utils.text_files import PathLike

VOCAB_FILES_NAMES = {"vocab_file": "vocab.json", "merges_file": "merges.txt"}


class GPT2Tokenizer(FastTokenizer):
    """With `add_bos_token`, each text starts with `bos_token`."""

    vocab_files_names = VOCAB_FILES_NAMES

    def __init__(
        self,
        vocab_file: PathLike,
        merges_file: PathLike,
        errors: str = "replace",
        unk_token: str = "<|endoftext|>",
        bos_token: str = "<|endoftext|>",
        eos_token: str = "<|endoftext|>",
        add_bos_token: bool = False,
        add_prefix_space: bool = False,
        **kwargs: Any,
    ) -> None:
        backend = byte_level_bpe(vocab_file, merges_file, errors, unk_token, add_prefix_space)
        super().__init__(
            backend, add_bos_token, unk_token=unk_token, bos_token=bos_token, eos_token=eos_token, **kwargs
        )
        if add_bos_token:
            start = {"id": "start", "ids": [self.bos_token_id], "tokens": [bos_token]}
            self._frame_with(processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [start]))


def byte_level_bpe(
    vocab_file: PathLike, merges_file: PathLike, errors: str, unk_token: str, add_prefix_space: bool
) -> Tokenizer:
    if errors != "replace":
        raise ConfigError(f"errors={errors!r} is not available: half a character always decodes to U+FFFD.")
    vocab = read_token_ids(vocab_file)
    # Without an unknown token, BPE would drop a byte that the vocabulary lacks.
    unknown = {} if set(pre_tokenizers.ByteLevel.alphabet()) <= set(vocab) else {"unk_token": unk_token}
    backend = Tokenizer(models.BPE(vocab, read_merges(merges_file, vocab), **unknown))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend
