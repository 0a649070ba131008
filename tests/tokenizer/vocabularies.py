"""Tiny vocabulary files, whose ids can be worked out by hand."""

import json
import struct

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "##s", "cafe", ".", "你", "The", "a.b"]
BPE = ["<s>", "<pad>", "</s>", "<unk>", "a", "b", "Ġ", "ab", "Ġab", "<mask>", "<|endoftext|>", "<", ">", "s"]
PIECES = ["<pad>", "</s>", "<unk>", "▁", "▁the", "▁cat", "s"]


def write_words(folder):
    (path := folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    return path


def write_bpe(folder):
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(BPE)}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", encoding="utf-8")
    return folder / "vocab.json", folder / "merges.txt"


def write_sentencepiece(folder, trainer=b""):
    """Protocol buffers by hand: field 1 is a piece, with its text in field 1 and its score in field 2."""
    field = lambda number, data: bytes([number << 3 | 2, len(data)]) + data
    pieces = [field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -1)) for text in PIECES]
    (path := folder / "spiece.model").write_bytes(b"".join(pieces) + field(2, trainer))
    return path


def write_chinese(folder):
    """As Google's Chinese BERT has it: each character both alone and after ##."""
    characters = [mark + character for mark in ("", "##") for character in "我喜欢北京杭研"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "，", "cat", "##s", *characters]
    (path := folder / "chinese.txt").write_text("\n".join(tokens), encoding="utf-8")
    return path
