"""Tokenizers that need no vocabulary file: one token a byte, or one a character."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from libai.errors import ConfigError, DataError
from libai.tokenizer.tokenization_base import PreTrainedTokenizer
from libai.utils.text_files import PathLike, find_text, read_text


class ByteTokenizer(PreTrainedTokenizer):
    """The 256 bytes of UTF-8, so any text fits. A byte's token is the character with its number."""

    keeps_spaces = True

    def __init__(self, **special_tokens: Any) -> None:
        super().__init__()
        self._set_special_tokens(special_tokens)  # unlike the base class, this refuses a misspelt keyword
        self.add_tokens(self.all_special_tokens)

    @property
    def vocab_size(self) -> int:
        return 256

    def _tokenize(self, text: str) -> list[str]:
        return list(text.encode().decode("latin-1"))

    def _convert_token_to_id(self, token: str) -> int | None:
        return ord(token) if len(token) == 1 and ord(token) < 256 else None

    def _convert_id_to_token(self, index: int) -> str:
        return chr(index)

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        data = b"".join(t.encode("utf-8" if t in self.added_tokens_encoder else "latin-1") for t in tokens)
        return data.decode(errors="replace")  # a model may emit half a character

    def encode_corpus(self, text: str) -> np.ndarray:
        if type(self)._tokenize is not ByteTokenizer._tokenize or self._added_words():
            return super().encode_corpus(text)
        return np.frombuffer(text.encode(), np.uint8)

    def _as_backend(self) -> Tokenizer | None:
        if type(self) is not ByteTokenizer:
            return None
        # The library spells a printable byte as itself, and the others, in order, from U+0100 on.
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        others = (letter for letter in alphabet if ord(letter) > 255)
        vocab = {chr(byte) if chr(byte) in alphabet else next(others): byte for byte in range(256)}
        backend = Tokenizer(models.BPE(vocab, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return _with_added_tokens(backend, self)


class CharTokenizer(PreTrainedTokenizer):
    """The sorted distinct characters of `characters`, or of the text at `path` (see `TextDataset`)."""

    keeps_spaces = True

    def __init__(
        self, path: PathLike | None = None, characters: str | None = None, **special_tokens: Any
    ) -> None:
        super().__init__()
        self._set_special_tokens(special_tokens)
        if characters is None:
            found: set[str] = set()
            for _, pieces in read_text(find_text(path)):
                for piece in pieces:
                    found.update(map(chr, np.flatnonzero(np.bincount(_code_points(piece)))))
            if not found:
                raise DataError(f"{path} is empty, so CharTokenizer has no characters. Check the path.")
        elif path is not None or not isinstance(characters, str) or not characters:
            raise ConfigError(
                f"CharTokenizer got path={path!r} and characters={characters!r}. Give either a path or a "
                "string of characters."
            )
        else:
            found = set(characters)
        self.characters = "".join(sorted(found))
        self._ids = {character: index for index, character in enumerate(self.characters)}
        # A saved tokenizer must not depend on the corpus still being there.
        self.init_kwargs = {"characters": self.characters}
        self.add_tokens(self.all_special_tokens)

    @property
    def vocab_size(self) -> int:
        return len(self.characters)

    def _tokenize(self, text: str) -> list[str]:
        return list(text)

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.characters[index]

    def _unknown(self, token: str) -> DataError:
        code = f" (U+{ord(token):04X})" if len(token) == 1 else ""
        return DataError(
            f"The character {token!r}{code} is not among the {self.vocab_size} of this CharTokenizer. Build "
            "the tokenizer from text that has it, or use ByteTokenizer."
        )

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        return "".join(tokens)

    def encode_corpus(self, text: str) -> np.ndarray:
        if type(self)._tokenize is CharTokenizer._tokenize and not self._added_words():
            known, wanted = _code_points(self.characters), _code_points(text)
            ids = np.searchsorted(known, wanted).clip(max=len(known) - 1)
            if np.array_equal(known[ids], wanted):
                return ids
        return super().encode_corpus(text)  # also deals with unknown characters

    def _as_backend(self) -> Tokenizer | None:
        if type(self) is not CharTokenizer:
            return None
        backend = Tokenizer(models.WordLevel(self.get_vocab(), unk_token=self.unk_token or "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
        return _with_added_tokens(backend, self)


def _with_added_tokens(backend: Tokenizer, source: PreTrainedTokenizer) -> Tokenizer:
    specials = source.all_special_tokens
    backend.add_tokens(
        [AddedToken(token, special=token in specials) for token in source.added_tokens_encoder]
    )
    return backend


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
