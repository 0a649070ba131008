"""Generation beside transformers: whether the tokens are equal, or how fast they come."""

import argparse
import json
import statistics
import sys

from benchmarks.measure import HERE, print_header, print_row, run

GPT2 = "openai-community/gpt2"
STORIES = ["Once upon a time", "The three laws of thermodynamics, in plain words, say that", "Tokyo (東京"]
QUESTIONS = ["What is the capital of France?", "Write a Python function that reverses a string.", "Say hi"]
PROMPTS = {
    GPT2: STORIES,
    "HuggingFaceTB/SmolLM2-135M-Instruct": [
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in QUESTIONS
    ],
    "google-t5/t5-small": [
        "translate English to German: The house is wonderful.",
        "summarize: The tower is 324 metres tall, about the same height as an 81-storey building, and the "
        "tallest structure in Paris. Its base is square, and it was finished in 1889.",
        "translate English to French: Good morning!",
    ],
}

# For `search`. The first has no option, so that a difference in the model shows apart from one in the search.
SEARCHES = [
    {},
    dict(repetition_penalty=1.3, no_repeat_ngram_size=2),
    dict(num_beams=4),
    dict(
        num_beams=3, num_return_sequences=2, length_penalty=2.0, early_stopping=True, no_repeat_ngram_size=3
    ),
    dict(num_beams=3, min_new_tokens=10, repetition_penalty=1.2, encoder_no_repeat_ngram_size=3),
]


def ours(job: list, ranks: int = 1, cores: int | None = None) -> list[dict]:
    launch = sys.executable, "-m", "libai.launch", "--nproc", ranks, HERE / "generating_rank.py"
    return json.loads(run([*launch, json.dumps(job)], cores).splitlines()[-1])


def theirs(python: str, job: list, cores: int | None = None) -> list[dict]:
    command = python, HERE / "peers" / "transformers_generate.py", json.dumps(job)
    return json.loads(run(command, cores).splitlines()[-1])


def compare_tokens(args: argparse.Namespace) -> bool:
    print_header("Model", "Tensor ranks", "Rows equal", "Tokens")
    equal = True
    for name in args.models:
        prompts = PROMPTS[name]
        job = [name, args.tokens, True, [prompts[:1], prompts]]
        expected = [row for batch in theirs(args.torch_python, job, max(args.cores)) for row in batch["ids"]]
        for ranks in args.ranks:
            found = [row for batch in ours(job, ranks, max(args.cores)) for row in batch["ids"]]
            same = sum(a == b for a, b in zip(found, expected, strict=True))
            print_row(name, ranks, f"{same} of {len(expected)}", sum(map(len, expected)))
            equal &= found == expected
    return equal


def compare_searches(args: argparse.Namespace) -> bool:
    """Beams and penalties, through both `Generator.generate` and `generate_ids`."""
    from benchmarks.searches import by_function, by_mixin, job_of, load_with_mixin, transformers_ids
    from libai.hub import load_tokenizer

    print_header("Model", "Options", "Generator's rows equal", "generate_ids' rows equal")
    equal = True
    for name in args.models:
        tokenizer = load_tokenizer(name)
        rows = tokenizer.encode(PROMPTS[name][::2])
        ids = dict(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
        ids["pad_token_id"] = ids["eos_token_id"] if ids["pad_token_id"] is None else ids["pad_token_id"]
        cases = [job_of(rows, dict(options, max_new_tokens=args.tokens, **ids)) for options in SEARCHES]
        results, model = transformers_ids(args.torch_python, name, cases), load_with_mixin(name)
        for options, case, expected in zip(SEARCHES, cases, results, strict=True):
            pairs = (by_mixin(model, case), expected["batch"]), (by_function(model, case), expected["alone"])
            counts = [f"{sum(map(list.__eq__, found, theirs))} of {len(theirs)}" for found, theirs in pairs]
            print_row(name, " ".join(f"{key}={value}" for key, value in options.items()) or "greedy", *counts)
            equal &= all(found == theirs for found, theirs in pairs)
    return equal


def compare_speed(args: argparse.Namespace) -> bool:
    print_header("Cores", "Library", "Tokens/s", "Range", "Ratio to transformers")
    job, equal = [GPT2, args.tokens, False, [STORIES[:1]] * 3], True
    for cores in args.cores:
        rates: dict[str, list[float]] = {"transformers": [], "LiBai": []}
        for _ in range(args.rounds):  # in alternation, so that a slow minute hits both alike
            both = theirs(args.torch_python, job, cores), ours(job, 1, cores)
            equal &= both[0][0]["ids"] == both[1][0]["ids"]
            for found, batches in zip(rates.values(), both, strict=True):
                found += [len(batch["ids"][0]) / batch["seconds"] for batch in batches[1:]]  # one warms up
        for name, found in rates.items():
            median, spread = statistics.median(found), f"{min(found):.1f}-{max(found):.1f}"
            ratio = median / statistics.median(rates["transformers"])
            print_row(cores, name, f"{median:.1f}", spread, f"{ratio:.2f}")
    return equal


def main() -> None:
    modes = dict(tokens=compare_tokens, search=compare_searches, speed=compare_speed)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes, help="tokens is greedy; speed is GPT-2's, with a batch of 1")
    parser.add_argument(
        "--torch-python", required=True, help="the Python of an environment with transformers"
    )
    parser.add_argument("--tokens", type=int, default=64, help="new tokens for each prompt")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="tensor sizes, for tokens")
    parser.add_argument("--models", nargs="+", choices=PROMPTS, default=list(PROMPTS), help="not for speed")
    parser.add_argument("--rounds", type=int, default=3, help="for speed")
    args = parser.parse_args()
    if not modes[args.mode](args):
        sys.exit("The tokens differ.")


if __name__ == "__main__":
    main()
