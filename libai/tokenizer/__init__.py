"""Text to token ids and back."""

from libai.tokenizer.build import build_tokenizer
from libai.tokenizer.plain import ByteTokenizer, CharTokenizer
from libai.tokenizer.tokenization_base import PreTrainedTokenizer

__all__ = ["ByteTokenizer", "CharTokenizer", "PreTrainedTokenizer", "build_tokenizer"]
