"""libai generate MODEL PROMPT [PROMPT ...] [options]"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterable
from typing import Any

from libai.errors import ConfigError, DataError
from libai.files import decode
from libai.launch import launch


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="libai generate",
        description="Continue prompts with a language model. One prompt is streamed; several run as a batch.",
        epilog='example: libai generate openai-community/gpt2 "Once upon a time" --temperature 0.8 --top-p 0.95',
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder in transformers' format, a run or a checkpoint")
    add("prompts", metavar="PROMPT", nargs="+", help="text; - stands for all of standard input")
    add("--max-new-tokens", metavar="N", type=int, default=100, help="default: 100")
    add(
        "--temperature",
        metavar="T",
        type=float,
        help="default: 0, which is greedy; 1 with --top-k or --top-p",
    )
    add("--top-k", metavar="K", type=int, help="draw from the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, default=0, help="default: 0")
    add(
        "--special-tokens",
        action="store_true",
        help="show those that the model writes, such as T5's sentinels",
    )
    add("--json", action="store_true", help="print a line for each prompt, with its `prompt` and new `text`")
    add("--ranks", metavar="N", default="1", help="split the model among N tensor-parallel ranks")
    return parser.parse_intermixed_args(argv)


def main(argv: list[str]) -> int:
    return launch(f"{__name__}:on_rank", argv, _parse(argv).ranks, shlex.join(["libai", "generate", *argv]))


def on_rank() -> None:
    from libai import parallel
    from libai.inference import generate, stream
    from libai.inference.sampling import Sampling
    from libai.inference.scoring import is_encoder_decoder

    args = _parse(sys.argv[1:])
    sampling = Sampling(args.temperature, args.top_k, args.top_p)  # refused before the model is loaded
    prompts = parallel.broadcast_py_object(
        _read_prompts(args.prompts) if parallel.is_main_process() else None
    )
    parallel.setup_dist_util({"tensor_parallel_size": parallel.get_world_size()})
    model, tokenizer, options = _open(args.model)
    options.update(vars(sampling), seed=args.seed, skip_special_tokens=not args.special_tokens)

    def show(pieces: Iterable[str]) -> None:
        for piece in pieces:  # on every rank, since reading a stream runs the model
            if parallel.is_main_process():
                _write(piece)

    starts = [""] * len(prompts) if is_encoder_decoder(model) else prompts
    if len(prompts) == 1 and not args.json:
        pieces = stream(model, tokenizer, prompts[0], args.max_new_tokens, **options)
        for part in starts, pieces, "\n":
            show(part)
        return
    texts = generate(model, tokenizer, prompts, args.max_new_tokens, **options)
    if args.json:
        show(
            json.dumps({"prompt": prompt, "text": text}) + "\n"
            for prompt, text in zip(prompts, texts, strict=True)
        )
    else:
        show(["\n---\n".join(map(str.__add__, starts, texts)), "\n"])


def _read_prompts(prompts: list[str]) -> list[str]:
    try:
        piped = decode(sys.stdin.buffer.read()) if "-" in prompts else ""
        return [piped if prompt == "-" else prompt.encode().decode() for prompt in prompts]
    except UnicodeError as error:
        raise DataError(
            f"A prompt is not valid UTF-8 ({error}). Convert it, for example with iconv."
        ) from None


def _open(source: str) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its tokenizer, and the options that its files set."""
    from libai.config import try_get_key
    from libai.hub import load_pretrained, load_tokenizer
    from libai.hub.export import GENERATION
    from libai.hub.files import CONFIG
    from libai.hub.runs import is_run, open_run

    if is_run(source):
        run = open_run(source)
        if run.tokenizer is None:
            raise ConfigError(
                f"The config of {source} has no `tokenization`, so its model cannot read text. From Python, "
                "libai.inference.generate_ids takes token ids."
            )
        own = (
            None if hasattr(run.model, "max_positions") else try_get_key(run.cfg, "model.cfg.max_seq_length")
        )
        return run.model, run.tokenizer, {"context": own}
    tokenizer, model = load_tokenizer(source), load_pretrained(source)
    files, options = model.pretrained.files, dict[str, Any]()
    settings = {**files.json(CONFIG), **(files.json(GENERATION) if files.find(GENERATION) else {})}
    if (stop := settings.get("eos_token_id")) is not None:
        options["stop_ids"] = stop if isinstance(stop, list) else [stop]
    if (start := settings.get("decoder_start_token_id")) is not None:
        options["start_id"] = start
    return model, tokenizer, options


def _write(text: str) -> None:
    from libai.inference.text import without_controls

    try:
        sys.stdout.buffer.write((without_controls(text) if sys.stdout.isatty() else text).encode())
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; the other ranks still need this one
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
