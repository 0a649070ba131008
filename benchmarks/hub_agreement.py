"""Do loaded and exported models give transformers' scores within 1e-4, at tensor size 1 and 2?"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.measure import HERE, print_header, print_row, run
from libai.hub import load_tokenizer
from tests.hub.cases import NAMES, TINY, difference, expected

MODELS = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
    "microsoft/swin-tiny-patch4-window7-224",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
TEXTS = "The ferry leaves at nine, so we had better finish our coffee and walk down.", "It rained all week."
TOLERANCE, SIZES = 1e-4, (1, 2)


def inputs_for(name: str) -> dict[str, np.ndarray]:
    if "vit" in name or "swin" in name:
        return dict(pixel_values=np.random.default_rng(0).uniform(-1, 1, (2, 3, 224, 224)).astype(np.float32))
    tokenizer = load_tokenizer(name)
    rows = [tokenizer.encode(text) for text in TEXTS]
    mask = np.arange(len(rows[0])) < np.array([[len(row)] for row in rows])
    ids = np.full(mask.shape, tokenizer.pad_token_id or 0)
    ids[mask] = np.concatenate(rows)
    inputs = dict(input_ids=ids, attention_mask=mask.astype(np.int64))
    if "t5" in name:
        inputs["decoder_input_ids"] = np.array([[0, *row[:4]] for row in rows])
    return inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch-python", required=True, help="the Python of an environment with transformers"
    )
    parser.add_argument("--model", action="append", help="check only this model; repeatable")
    args = parser.parse_args()
    cases = {name.replace("/", "--"): (name, inputs_for(name)) for name in args.model or MODELS}
    if not args.model:  # these cover the other heads and options
        cases |= {f"tiny-{name}": (str(TINY / name), expected(name)[0]) for name in NAMES}

    with tempfile.TemporaryDirectory() as scratch:
        folder, worst = Path(scratch), 0.0
        (folder / "cases.json").write_text(json.dumps({case: source for case, (source, _) in cases.items()}))
        for case, (_, inputs) in cases.items():
            (folder / case).mkdir()
            safetensors.numpy.save_file(inputs, folder / case / "inputs.safetensors")
        for size in SIZES:
            run([sys.executable, "-m", "libai.launch", "--nproc", size, HERE / "hub_rank.py", folder])
        print(run([args.torch_python, HERE / "peers" / "hub_transformers.py", "check", folder]))

        columns = [f"{way}, tensor {size}" for way in ("Loaded", "Exported") for size in SIZES]
        print_header("Model", "Largest score", *columns, "Both in float64", "transformers' own rounding")
        for case, (_, inputs) in cases.items():
            found = {file.stem: np.load(file) for file in (folder / case).glob("*.npy")}
            pairs = [(f"ours-{size}", "float32") for size in SIZES]
            pairs += [(f"ours-{size}", f"from-export-{size}") for size in SIZES]
            pairs += [("ours-float64", "float64"), ("float32", "float64")]
            errors = [difference(found[first], found[second], inputs) for first, second in pairs]
            worst = np.max([worst, *errors[: len(columns)]])
            largest = difference(found["float32"], 0, inputs)
            print_row(case.replace("--", "/"), f"{largest:.0f}", *(f"{error:.1e}" for error in errors))
    sys.exit(None if worst <= TOLERANCE else f"The largest difference, {worst:.1e}, is over {TOLERANCE}.")


if __name__ == "__main__":
    main()
