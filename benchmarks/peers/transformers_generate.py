"""transformers' side of generation.py: greedy tokens and seconds for each batch of prompts, as JSON."""

import json
import os
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

name, count, may_stop, batches = json.loads(sys.argv[1])
torch.set_num_threads(len(os.sched_getaffinity(0)))
answers = AutoConfig.from_pretrained(name).is_encoder_decoder
model = (AutoModelForSeq2SeqLM if answers else AutoModelForCausalLM).from_pretrained(
    name, dtype=torch.float32
)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if answers else "left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
stop = tokenizer.eos_token_id
if not may_stop:
    stop = model.generation_config.eos_token_id = None

results = []
for prompts in batches:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    start = time.perf_counter()
    with torch.inference_mode():
        ids = model.generate(
            **inputs, max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
    seconds = time.perf_counter() - start
    rows = ids[:, 1 if answers else inputs.input_ids.shape[1] :].tolist()
    results.append(
        {"ids": [row[: row.index(stop) + 1] if stop in row else row for row in rows], "seconds": seconds}
    )
print(json.dumps(results))
