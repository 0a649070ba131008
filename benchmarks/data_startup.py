"""Start-up and sampling time on token files of a billion tokens: python benchmarks/data_startup.py

The .bin is a sparse file of zeros, so this measures the index and the sampling, and not a disk.
Times are CPU seconds of this process.
"""

import argparse
import tempfile
import time
from functools import partial

import numpy as np

from libai.data import build_nlp_train_val_test_loader, fingerprint
from libai.data.data_utils.index_format import write_index
from libai.data.datasets import BertDataset, GPT2Dataset, T5Dataset
from libai.tokenizer import ByteTokenizer

SENTENCE, SENTENCES_IN_DOCUMENT, BATCH = 25, 20, 256


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10**9)
    documents = parser.parse_args().tokens // (SENTENCE * SENTENCES_IN_DOCUMENT)
    sentences = documents * SENTENCES_IN_DOCUMENT
    tokenizer = ByteTokenizer(
        **{f"{name}_token": f"<{name}>" for name in ("cls", "sep", "mask", "pad", "eos")},
        additional_special_tokens=[f"<{number}>" for number in range(100)],
    )
    datasets = [
        partial(GPT2Dataset, max_seq_length=1024),
        partial(BertDataset, max_seq_length=512, mask_lm_prob=0.15),
        partial(T5Dataset, max_seq_length=512, max_seq_length_dec=128, masked_lm_prob=0.15, full_masks=False),
    ]
    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/corpus"
        with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as tokens:
            sizes, bounds = (
                np.broadcast_to(SENTENCE, sentences),
                np.arange(documents + 1) * SENTENCES_IN_DOCUMENT,
            )
            write_index(index, np.dtype("<u2"), sizes, bounds, old=False)
            tokens.truncate(2 * SENTENCE * sentences)
        print(f"{sentences:,} sentences in {documents:,} documents")
        for make in datasets:
            start = time.process_time()
            dataset = make(
                "corpus", tokenizer, data_prefix=prefix, indexed_dataset=None, max_num_samples=None
            )
            loader, *_ = build_nlp_train_val_test_loader(
                [dataset], [[949, 50, 1]], [1], None, BATCH, 1, num_workers=0
            )
            fingerprint(loader.dataset)
            ready = time.process_time()
            next(iter(loader))
            each = (time.process_time() - ready) / BATCH
            print(
                f"{type(dataset).__name__}: ready in {ready - start:.2f} s, then {each * 1e3:.2f} ms a sample"
            )


if __name__ == "__main__":
    main()
