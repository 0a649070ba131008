"""Greedy generation beside transformers: whether the tokens are equal, or how fast they come."""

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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["tokens", "speed"], help="speed is GPT-2's, with a batch of 1")
    parser.add_argument(
        "--torch-python", required=True, help="the Python of an environment with transformers"
    )
    parser.add_argument("--tokens", type=int, default=64, help="new tokens for each prompt")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="tensor sizes, for tokens")
    parser.add_argument("--models", nargs="+", choices=PROMPTS, default=list(PROMPTS), help="for tokens")
    parser.add_argument("--rounds", type=int, default=3, help="for speed")
    args = parser.parse_args()
    if not (compare_tokens if args.mode == "tokens" else compare_speed)(args):
        sys.exit("The tokens differ.")


if __name__ == "__main__":
    main()
