"""Searches that transformers made on the tiny models, and models in the original's style with the same weights.

python -m benchmarks.searches --torch-python PYTHON wrote them, with transformers 5.27.1.
"""

import json
from pathlib import Path

import numpy as np
from omegaconf import DictConfig

from benchmarks.searches import STORED, TINY, by_function, by_mixin, load_with_mixin
from libai.config import LazyConfig
from libai.hub import load_pretrained
from libai.hub.loaders import GPT2LoaderHuggerFace
from libai.inference.arrays import to_tensor
from libai.inference.generator.generation_utils import Generator
from libai.runtime import nn

PROJECT = Path(__file__).parents[1] / "projects" / "original_style"
CASES = json.loads(STORED.read_text())
KINDS = "gpt2", "llama", "t5", "storyteller", "translator"


class Translator(nn.Module, Generator):
    """The original's protocol for an encoder-decoder, around our T5. Its past is an output, not an attribute."""

    def __init__(self):
        super().__init__()
        self.cfg = DictConfig(dict(is_encoder_decoder=True, decoder_start_token_id=0))
        self.t5, self.encoder_states = load_pretrained(TINY / "t5"), None

    def forward(
        self,
        encoder_input_ids=None,
        decoder_input_ids=None,
        encoder_attn_mask=None,
        past=None,
        only_encoder=False,
    ):
        if only_encoder:
            self.encoded = self.t5.encode(encoder_input_ids, encoder_attn_mask)
            return self.encoded.states
        encoded = self.encoded._replace(states=self.encoder_states, mask=encoder_attn_mask)
        unused_positions = to_tensor(np.zeros(tuple(decoder_input_ids.shape), np.int64))
        scores, past = self.t5.next_scores(decoder_input_ids, unused_positions, None, past, encoded)
        return {"logits": scores.unsqueeze(1), "past_key_values": past}

    def prepare_inputs_for_generation(
        self, input_ids, past=None, encoder_attn_mask=None, encoder_outputs=None
    ):
        self.encoder_states, ids = encoder_outputs, input_ids if past is None else input_ids[:, -1:]
        return dict(decoder_input_ids=ids, encoder_attn_mask=encoder_attn_mask, past=past)

    def _reorder_cache(self, past, beam_idx):
        past.reorder(beam_idx)


def load(kind):
    if kind == "storyteller":
        call = LazyConfig.load(PROJECT / "storyteller_config.py").model
        return GPT2LoaderHuggerFace(call, call.cfg, TINY / "gpt2").load()
    return Translator() if kind == "translator" else load_with_mixin(TINY / kind)


def cases_of(kind):
    return [
        case for case in CASES if case["model"] == dict(storyteller="gpt2", translator="t5").get(kind, kind)
    ]


def check(kind, model, case, **more):
    assert by_mixin(model, case, **more) == case["batch"], (kind, case)
    if kind == case["model"]:
        assert by_function(model, case, **more) == case["alone"], (kind, case)
