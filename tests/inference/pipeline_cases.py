"""Tiny published models with tokenizers, and what the three pipelines make of them on any layout."""

import json
import shutil

import numpy as np
from PIL import Image

from benchmarks.searches import TINY
from libai.inference.image_classification import ImageClassificationPipeline
from libai.inference.text_classification import TextClassificationPipeline
from libai.inference.text_generation import TextGenerationPipeline
from libai.tokenizer import BertTokenizer

WORDS = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", *(f"w{number}" for number in range(5, 37))]
PIXELS = np.random.default_rng(0).integers(0, 256, (11, 13, 3), np.uint8)


def write_models(folder):
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    for name in "gpt2", "t5", "bert-classifier", "vit":
        shutil.copytree(TINY / name, folder / name)
        if name != "vit":
            BertTokenizer(folder / "vocab.txt").save_pretrained(folder / name)
    settings = dict(size=dict(height=8, width=8), resample=3, image_mean=[0.1, 0.2, 0.3], image_std=[0.5] * 3)
    (folder / "vit" / "preprocessor_config.json").write_text(json.dumps(settings))
    Image.fromarray(PIXELS).save(folder / "image.png")


def results(folder, **layout):
    options = dict(max_new_tokens=4, num_beams=2, **layout)
    return [
        TextGenerationPipeline(f"{folder}/gpt2", **options)(["w5 w6", "w7"]),
        TextGenerationPipeline(f"{folder}/t5", **options)("w5 w6"),
        TextClassificationPipeline(f"{folder}/bert-classifier", **layout)("w5 w6", return_all_scores=True),
        ImageClassificationPipeline(f"{folder}/vit", **layout)(f"{folder}/image.png", return_all_scores=True),
    ]
