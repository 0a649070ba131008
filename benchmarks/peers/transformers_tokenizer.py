"""transformers' side of tokenizer_ids.py: a job as JSON in, the results as JSON out."""

import json
import sys

from transformers import AutoTokenizer, PreTrainedTokenizerFast

job, results = json.load(sys.stdin), {}
for source in job["sources"]:
    # transformers 5 rebuilds SmolLM2's tokenizer as GPT-2's, without the rule in its tokenizer.json that
    # digits stand alone. The generic class follows the file.
    reader = PreTrainedTokenizerFast if source.startswith("HuggingFaceTB/") else AutoTokenizer
    tokenizer = reader.from_pretrained(source)
    ids = [tokenizer.encode(text) for text in job["texts"]]
    pairs = [
        tokenizer(a, b, truncation=True, max_length=length, return_token_type_ids=True)
        for a, b, length in job["pairs"]
    ]
    results[source] = {
        "size": [len(tokenizer)],
        "special": [
            getattr(tokenizer, f"{name}_token_id") for name in ("eos", "unk", "pad", "cls", "sep", "mask")
        ],
        "ids": ids,
        "text": [
            tokenizer.decode(row, skip, clean_up_tokenization_spaces=False)
            for row in ids
            for skip in (False, True)
        ],
        "pairs": [pair["input_ids"] for pair in pairs],
        "types": [pair["token_type_ids"] for pair in pairs],
    }
json.dump(results, sys.stdout)
