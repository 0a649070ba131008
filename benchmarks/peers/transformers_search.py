"""transformers' side of searches.py: the ids of each case, as JSON."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

name, cases = sys.argv[1], json.loads(sys.argv[2])
answers = AutoConfig.from_pretrained(name).is_encoder_decoder
kind = AutoModelForSeq2SeqLM if answers else AutoModelForCausalLM
model = kind.from_pretrained(name, dtype=torch.float32)


def padded(rows, filler):
    longest = max(map(len, rows))
    fill = [[filler] * (longest - len(row)) for row in rows]
    return torch.tensor([row + rest if answers else rest + row for row, rest in zip(rows, fill, strict=True)])


def generate(rows, options):
    mask = padded([[1] * len(row) for row in rows], 0)
    with torch.inference_mode():
        return model.generate(
            padded(rows, options["pad_token_id"]), attention_mask=mask, do_sample=False, **options
        )


def new_tokens(rows, options):
    """Each text's first tokens, and its new ones up to its end token."""
    ends = options["eos_token_id"] if isinstance(options["eos_token_id"], list) else [options["eos_token_id"]]
    start = 1 if answers else max(map(len, rows))
    for ids in generate(rows, options).tolist():
        end = next((place + 1 for place in range(start, len(ids)) if ids[place] in ends), None)
        yield ids[:start], ids[start:end]


def batch(rows, options):
    """Filled anew, since transformers' beam search fills with the end token when the pad id is 0."""
    texts = [first + new for first, new in new_tokens(rows, options)]
    return [text + [options["pad_token_id"]] * (max(map(len, texts)) - len(text)) for text in texts]


results = [
    {
        "batch": batch(case["rows"], case["options"]),
        "alone": [new for row in case["rows"] for _, new in new_tokens([row], case["options"])],
    }
    for case in cases
]
print(json.dumps(results))
