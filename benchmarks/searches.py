"""One search by LiBai's two interfaces and by transformers. As a script, it stores transformers' for the tests."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from benchmarks.measure import HERE, run

TINY = HERE.parent / "tests" / "hub" / "tiny"
STORED = HERE.parent / "tests" / "inference" / "transformers_searches.json"
CHOICES: dict[str, list[Any]] = dict(
    repetition_penalty=[0.7, 1.6],
    no_repeat_ngram_size=[1, 2],
    encoder_no_repeat_ngram_size=[1, 2],
    min_new_tokens=[3],
    min_length=[6],
    forced_bos_token_id=[9],
    forced_eos_token_id=[4],
    exponential_decay_length_penalty=[[1, 1.7]],
    renormalize_logits=[True],
    remove_invalid_values=[True],
)


def job_of(rows: list[list[int]], options: dict[str, Any]) -> dict[str, Any]:
    return {"rows": rows, "options": options}


def transformers_ids(python: str, name: str | Path, cases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each case, the ids of its padded "batch", and the new ids of each row run "alone"."""
    command = python, HERE / "peers" / "transformers_search.py", str(name), json.dumps(cases)
    return json.loads(run(command, None).splitlines()[-1])


def load_with_mixin(name: str | Path) -> Any:
    from libai.hub import load_pretrained
    from libai.inference.generator.generation_utils import Generator

    model = load_pretrained(name)
    model.__class__ = type("WithGenerator", (type(model), Generator), {})
    return model


def by_mixin(model: Any, case: dict[str, Any], **more: Any) -> list[list[int]]:
    from libai.inference.arrays import pad_rows, to_array, to_tensor
    from libai.inference.generator.arguments import has_encoder

    ids, mask = pad_rows(case["rows"], not has_encoder(model), case["options"]["pad_token_id"])
    found = model.generate(to_tensor(ids), attention_mask=to_tensor(mask), **case["options"], **more)
    return to_array(found).tolist()


def by_function(model: Any, case: dict[str, Any], **more: Any) -> list[list[int]]:
    from libai.inference import generate_ids

    return generate_ids(model, case["rows"], start_id=0, **case["options"], **more)


def random_case(rng: random.Random) -> dict[str, Any]:
    """With many end tokens in a vocabulary of 37, texts end at different lengths."""
    rows = [[rng.randrange(3, 37) for _ in range(length)] for length in rng.sample([1, 2, 3, 4], 2)]
    ends = rng.sample(range(3, 37), rng.choice([1, 4, 8]))
    options = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.25}
    options.update(rng.choice([{"max_new_tokens": 7}, {"max_length": 9}]), eos_token_id=ends, pad_token_id=2)
    if rng.random() < 0.7:
        beams = rng.choice([2, 3, 4])
        options.update(num_beams=beams, num_return_sequences=rng.randint(1, beams))
        options.update(length_penalty=rng.choice([-0.5, 0.0, 1.0, 2.0]))
        options.update(early_stopping=rng.choice([True, False, "never"]))
    return job_of(rows, options)


def is_meaningful(case: dict[str, Any]) -> bool:
    """With both of these, the decay multiplies the -3e38 that stands for a forbidden end token. transformers marks
    its empty beams by -1e9, so it then returns those, and texts that never ended."""
    return not {"remove_invalid_values", "exponential_decay_length_penalty"} <= case["options"].keys()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch-python", required=True, help="the Python of an environment with transformers"
    )
    parser.add_argument("--cases", type=int, default=24, help="for each model")
    args, rng, lines = parser.parse_args(), random.Random(0), []
    for name in "gpt2", "llama", "t5":
        cases = list(filter(is_meaningful, (random_case(rng) for _ in range(args.cases))))
        results = transformers_ids(args.torch_python, TINY / name, cases)
        lines += [
            json.dumps({"model": name, **case, **ids}) for case, ids in zip(cases, results, strict=True)
        ]
    STORED.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
