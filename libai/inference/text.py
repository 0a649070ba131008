"""Continue text: `tokens` with a tokenizer on either side."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from libai.errors import DataError
from libai.inference.options import end_ids
from libai.inference.scoring import is_encoder_decoder
from libai.inference.tokens import stream_ids
from libai.models.contract import evaluation_mode
from libai.runtime import nn
from libai.tokenizer import PreTrainedTokenizer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def stream(
    model: nn.Module,
    tokenizer: PreTrainedTokenizer,
    prompts: str | Sequence[str],
    max_new_tokens: int | None = None,
    *,
    skip_special_tokens: bool = True,
    **options: Any,
) -> Iterator[Any]:
    """The new text in pieces of whole characters: strings, or for a list of prompts, lists of strings.

    The options are `stream_ids`'s. The tokenizer gives the defaults of `stop_ids`, `start_id` and `vocab_size`.
    """
    texts, answers = [prompts] if isinstance(prompts, str) else prompts, is_encoder_decoder(model)
    rows = [encode_prompt(tokenizer, text, answers) for text in texts]
    options.setdefault("stop_ids", sorted({tokenizer.eos_token_id, tokenizer.eod_token_id} - {None}))
    options.setdefault("vocab_size", len(tokenizer))
    if answers and options.get("bos_token_id") is None:
        options.setdefault(
            "start_id", tokenizer.bos_token_id if tokenizer.bos_token else tokenizer.pad_token_id
        )
    steps = stream_ids(model, rows, max_new_tokens, **options)
    stops = options["stop_ids"] if options.get("eos_token_id") is None else options["eos_token_id"]
    stops, copies = end_ids(stops), options.get("num_return_sequences") or 1
    decoders = [
        Decoder(tokenizer, [] if answers else row, skip_special_tokens) for row in rows for _ in range(copies)
    ]

    def pieces() -> Iterator[list[str]]:
        for step in steps:
            yield [
                "" if token is None or token in stops else decoder.add(token)
                for decoder, token in zip(decoders, step, strict=True)
            ]
        yield [decoder.rest() for decoder in decoders]

    return (each[0] if isinstance(prompts, str) and copies == 1 else each for each in pieces() if any(each))


def generate(
    model: nn.Module,
    tokenizer: PreTrainedTokenizer,
    prompts: str | Sequence[str],
    max_new_tokens: int | None = None,
    **options: Any,
) -> Any:
    """The text that follows a prompt, or each of a list, without the prompt. The options are `stream`'s.

    With `num_return_sequences` above 1 the result is always a list, in which a prompt's texts are neighbours.
    """
    texts = [prompts] if isinstance(prompts, str) else prompts
    with evaluation_mode(model):
        pieces = list(stream(model, tokenizer, texts, max_new_tokens, **options))
    count = len(texts) * (options.get("num_return_sequences") or 1)
    results = ["".join(step[row] for step in pieces) for row in range(count)]
    return results[0] if isinstance(prompts, str) and count == 1 else results


def without_controls(text: str) -> str:
    """A model can write anything, and a terminal would obey its control characters."""
    return _CONTROL.sub("\ufffd", text)


def encode_prompt(tokenizer: PreTrainedTokenizer, text: str, for_encoder: bool) -> list[int]:
    if not isinstance(text, str):
        raise DataError(f"A prompt must be text, not {text!r:.60}. generate_ids takes token ids.")
    ids = tokenizer.encode_inputs(text)["input_ids"] if for_encoder else tokenizer.encode(text)
    if not ids and tokenizer.bos_token is None:
        raise DataError(
            "A prompt is empty, and the tokenizer has no bos_token to start from. Give some text."
        )
    return ids or [tokenizer.bos_token_id]


class Decoder:
    """Decodes each token together with those before it, on which its spacing and its bytes' meaning depend."""

    def __init__(self, tokenizer: PreTrainedTokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._decode = lambda ids: tokenizer.decode(ids, skip_special_tokens, False)
        self._shown, self._waiting = prompt, list[int]()

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):  # perhaps half a character
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        return self._decode(self._shown + self._waiting)[len(self._decode(self._shown)) :]
