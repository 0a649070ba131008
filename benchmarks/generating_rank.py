"""Our side of generation.py: greedy tokens and seconds for each batch of prompts, as JSON."""

import json
import sys
import time

from libai.hub import load_pretrained, load_tokenizer
from libai.inference import generate_ids
from libai.utils import distributed as dist

name, count, may_stop, batches = json.loads(sys.argv[1])
dist.setup_dist_util({"tensor_parallel_size": dist.get_world_size()})
model, tokenizer = load_pretrained(name), load_tokenizer(name)
options = dict(stop_ids=[tokenizer.eos_token_id] * may_stop, start_id=tokenizer.pad_token_id)

results = []
for prompts in batches:
    rows = tokenizer.encode(prompts)
    start = time.perf_counter()
    ids = generate_ids(model, rows, count, **options)
    results.append({"ids": ids, "seconds": time.perf_counter() - start})
if dist.is_main_process():
    print(json.dumps(results))
