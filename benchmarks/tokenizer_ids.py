"""Compare token ids with transformers' on awkward text, and check that it loads what LiBai saves.

    python -m benchmarks.tokenizer_ids --torch-python /path/to/python-with-transformers

Exits with 1 if anything differs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from libai.hub import load_tokenizer
from libai.hub.files import ModelFiles
from libai.tokenizer import (
    BertTokenizer,
    ByteTokenizer,
    CharTokenizer,
    GPT2Tokenizer,
    RobertaTokenizer,
    T5Tokenizer,
)

MODELS = {
    "openai-community/gpt2": GPT2Tokenizer,
    "google-bert/bert-base-uncased": BertTokenizer,
    "FacebookAI/roberta-base": RobertaTokenizer,
    "distilbert/distilbert-base-uncased": BertTokenizer,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": BertTokenizer,
    "google-t5/t5-small": T5Tokenizer,
    "HuggingFaceTB/SmolLM2-135M-Instruct": None,  # its vocab.json does not say that digits stand alone
}
TEXTS = [
    "Hello, world! Don't stop; it's 3.14159 or 1,000,000 .",
    "  leading and trailing  \t\n",
    "line one\r\nline two\n\n\nthree",
    "Café naïve Ångström İstanbul STRASSE ß e\u0301",
    "你好，世界。こんにちは 한국어 Привет مرحبا שלום",
    "😀 👨\u200d👩\u200d👧 🇫🇷 ½ ﬁ ① ＦＵＬＬ x²",
    "nul\0 bell\a soft\u00adhyphen no\u00a0break zero\u200bwidth \ufeffmark \ufffd",
    "a [MASK] b <mask> c <extra_id_0> d </s> e<|endoftext|>f [SEP] <|im_start|>user\n",
    "https://example.org/a_b?c=1&d=%20#e def f(x):\n    return x**2",
    "x" * 150 + " ##ing ▁a Ġb",
    "in  2024,   12 of 345",
    " ",
]
PAIRS = [(a, b, length) for a in TEXTS[:5] for b in TEXTS[:5] for length in (15, 16, 40)]


def results(tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    pairs = [tokenizer.encode_inputs(a, b, max_length=length) for a, b, length in PAIRS]
    return {
        "size": [len(tokenizer)],
        "special": [
            getattr(tokenizer, f"{name}_token_id") for name in ("eos", "unk", "pad", "cls", "sep", "mask")
        ],
        "ids": ids,
        "text": [tokenizer.decode(row, skip, False) for row in ids for skip in (False, True)],
        "pairs": [pair["input_ids"] for pair in pairs],
        "types": [pair["tokentype_ids"] for pair in pairs],
    }


def cases(folder):
    """Each is a title, a tokenizer of ours, and what transformers loads to compare with it."""
    plain = {"bytes": ByteTokenizer(eos_token="</s>"), "characters": CharTokenizer(characters="".join(TEXTS))}
    for name, tokenizer in plain.items():
        tokenizer.save_pretrained(folder / name)
        yield f"{name}, saved", tokenizer, str(folder / name)
    for name, face in MODELS.items():
        tokenizer = load_tokenizer(name)
        yield name, tokenizer, name
        tokenizer.save_pretrained(folder / name)
        files = ModelFiles(name)
        (folder / name / "config.json").write_bytes(files.get("config.json").read_bytes())
        yield f"{name}, saved", tokenizer, str(folder / name)
        if face is not None:
            paths = [files.get(file) for file in face.vocab_files_names.values()]
            yield f"{name}, as {face.__name__}", face(*paths, add_bos_token=face is not GPT2Tokenizer), name


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--torch-python", required=True, help="the Python of an environment with transformers"
    )
    peer = [parser.parse_args().torch_python, Path(__file__).parent / "peers" / "transformers_tokenizer.py"]
    with tempfile.TemporaryDirectory() as folder:
        found = [(title, results(tokenizer), source) for title, tokenizer, source in cases(Path(folder))]
        job = {"sources": sorted({source for *_, source in found}), "texts": TEXTS, "pairs": PAIRS}
        done = subprocess.run(peer, input=json.dumps(job), text=True, stdout=subprocess.PIPE, check=True)
    theirs, failed = json.loads(done.stdout), False
    for title, ours, source in found:
        both = [(key, a, b) for key in ours for a, b in zip(ours[key], theirs[source][key], strict=True)]
        wrong = [(key, a, b) for key, a, b in both if a != b]
        print(f"{title}: {len(both) - len(wrong)} of {len(both)} equal")
        for key, a, b in wrong[:3]:
            print(f"  {key}: LiBai {a!r}\n  {key}: transformers {b!r}")
        failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
