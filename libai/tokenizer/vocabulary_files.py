"""Read the files that vocabularies are published in, however they were saved."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from libai.errors import DataError
from libai.utils.json_files import read_object
from libai.utils.text_files import PathLike, TextFile

MAX_BYTES = 256 << 20  # the largest published tokenizer.json is about an eighth of this


def _checked(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not (found := Path(os.path.expanduser(path))).is_file():
        raise DataError(f"There is no vocabulary file at {path}. Check the path.")
    if found.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a vocabulary. Check the path.")
    return found


def read_whole(path: PathLike) -> str:
    file = TextFile(_checked(path))
    if file.is_binary():
        raise DataError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return "".join(file.pieces())


def read_json(path: PathLike, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not os.path.isfile(path) else read_object(_checked(path), DataError)


def read_token_lines(path: PathLike) -> dict[str, int]:
    """A `vocab.txt`: a token's id is the number of its line, from 0."""
    vocab: dict[str, int] = {}
    for index, line in enumerate(read_whole(path).rstrip("\n \t").split("\n")):
        token = line.strip(" \t")  # other white space can be a token
        if not token or token in vocab or " " in token or "\t" in token:
            problem = f"repeats line {vocab[token] + 1}" if token in vocab else "is not one token"
            raise DataError(
                f"Line {index + 1} of {path}, {line[:40]!r}, {problem}. A token's id is its line number, so "
                "each line must hold one distinct token. Remove the line, or put a placeholder there."
            )
        vocab[token] = index
    return vocab


def read_token_ids(path: PathLike) -> dict[str, int]:
    """A `vocab.json`."""
    vocab = read_json(path)
    ids = list(vocab.values())
    if not ids or any(type(index) is not int for index in ids) or sorted(ids) != list(range(len(ids))):
        raise DataError(f"{path} must map tokens to the ids from 0 up, each once. Check the path.")
    return vocab


def read_merges(path: PathLike, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """A `merges.txt`: two tokens a line, in order of priority."""
    merges: list[tuple[str, str]] = []
    for number, line in enumerate(read_whole(path).split("\n"), 1):
        parts = line.split()
        if not parts or (not merges and line.startswith("#version")):
            continue
        if len(parts) != 2 or any(token not in vocab for token in (*parts, "".join(parts))):
            raise DataError(
                f"Line {number} of {path}, {line[:40]!r}, does not join two tokens of the vocabulary into a "
                "third. Check that the two files belong together."
            )
        merges.append((parts[0], parts[1]))
    # Each token of a BPE is a character, a special token or the result of a merge.
    made = {first + second for first, second in merges}
    unreachable = sum(len(token) > 1 and token not in made for token in vocab)
    if unreachable > max(100, len(vocab) // 20) or (not merges and unreachable):
        raise DataError(
            f"The {len(merges)} merges of {path} cannot make {unreachable} of the vocabulary's tokens. Is the "
            "file cut short, or from another model?"
        )
    return merges


def read_sentencepiece(path: PathLike) -> tuple[list[tuple[str, float]], bytes]:
    """A `spiece.model`: its pieces with their scores, and its compiled normalisation rules."""
    from google.protobuf.message import DecodeError

    try:
        model = _sentencepiece_message().FromString(_checked(path).read_bytes())
        pieces = [(piece.text.decode(), piece.score) for piece in model.pieces]
    except (DecodeError, UnicodeDecodeError):
        pieces = []
    if not pieces:
        raise DataError(f"{path} is not a SentencePiece model. Name a file such as spiece.model.")
    trainer, normalizer = model.trainer, model.normalizer
    no_prefix = normalizer.HasField("add_dummy_prefix") and not normalizer.add_dummy_prefix
    if trainer.model_type > 1 or trainer.byte_fallback or no_prefix:
        raise DataError(
            f"{path} is not of T5's kind (unigram, with a leading space and no byte fallback). Use the "
            "model's tokenizer.json, with libai.hub.load_tokenizer."
        )
    return pieces, normalizer.rules


def _sentencepiece_message() -> Any:
    # The sentencepiece package's own message classes need a newer protobuf than OneFlow allows.
    from google.protobuf import descriptor_pb2, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, dict[str, tuple[int, Any]]] = {
        "Piece": {"text": (1, kinds.TYPE_BYTES), "score": (2, kinds.TYPE_FLOAT)},
        "Trainer": {"model_type": (3, kinds.TYPE_INT32), "byte_fallback": (35, kinds.TYPE_BOOL)},
        "Normalizer": {"rules": (2, kinds.TYPE_BYTES), "add_dummy_prefix": (3, kinds.TYPE_BOOL)},
        "Model": {"pieces": (1, "Piece"), "trainer": (2, "Trainer"), "normalizer": (3, "Normalizer")},
    }
    file = descriptor_pb2.FileDescriptorProto(name="libai_sentencepiece.proto", package="libai")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label = kinds.LABEL_REPEATED if field == "pieces" else kinds.LABEL_OPTIONAL
            nested = {"type": kinds.TYPE_MESSAGE, "type_name": f".libai.{kind}"}
            message.field.add(
                name=field, number=number, label=label, **(nested if kind in messages else {"type": kind})
            )
    return message_factory.GetMessages([file])["libai.Model"]
