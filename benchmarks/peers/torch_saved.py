"""The maker of tests/hub/torch_saved: files that PyTorch wrote, for the reader that does without PyTorch.

torch_saved.py tests/hub/tiny/gpt2 tests/hub/torch_saved
"""

import sys
from pathlib import Path

import torch
import transformers

if __name__ == "__main__":
    gpt2, folder = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    table = torch.arange(12.0).reshape(3, 4)
    state = {
        "plain": table,
        "tied": table,
        "transposed": table.t(),
        "slice": table[1:, 2:],
        "expanded": torch.arange(3).expand(2, 3),
        "scalar": torch.tensor(-2.5, dtype=torch.float64),
        "half": (table / 4).half(),
        "bfloat": (table / 4).bfloat16(),
        "mask": table > 5,
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(table + 1),
    }
    torch.save(state, folder / "archive.bin")
    torch.save(state, folder / "stream.bin", _use_new_zipfile_serialization=False)
    torch.save(transformers.GPT2LMHeadModel.from_pretrained(gpt2).state_dict(), folder / "gpt2.bin")
