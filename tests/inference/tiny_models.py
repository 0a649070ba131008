"""Random models with weights large enough that every token of the prompt matters, and a slow reference."""

import numpy as np
from omegaconf import DictConfig

from libai.models import GPTForPreTraining, LlamaForCausalLM, T5ForPreTraining
from libai.runtime import flow
from libai.utils import distributed as dist
from tests.layers.numpy_layers import placed

PROMPTS = [[5, 9, 2, 7, 11], [3], [8, 1, 4]]
_SIZES = dict(vocab_size=37, hidden_size=16, num_attention_heads=4, initializer_range=0.6)
_T5 = dict(relative_attention_num_buckets=8, norm="rms", max_position_embeddings=None, decoder_layers=1)
_MODELS = {
    "gpt": (
        GPTForPreTraining,
        dict(hidden_layers=2, ffn_hidden_size=16, max_seq_length=8, output_dropout_prob=0.5),
    ),
    "llama": (LlamaForCausalLM, dict(hidden_layers=2, intermediate_size=16, num_key_value_heads=2)),
    "t5": (T5ForPreTraining, dict(hidden_layers=1, intermediate_size=16, tie_word_embeddings=False, **_T5)),
}
NAMES = list(_MODELS)


def build(name, kind=None, **changes):
    flow.manual_seed(0)
    default, sizes = _MODELS[name]
    return (kind or default)(DictConfig({**_SIZES, **sizes, **changes}))


def greedy_by_whole_passes(model, prompt, count):
    """One row, with no cache and no padding."""
    answers = isinstance(model, T5ForPreTraining)
    row = [0] if answers else list(prompt)
    for _ in range(count):
        inputs = [prompt, row] if answers else [row[-model.max_positions :]]
        outputs = model.eval()(*(placed(np.array([ids])) for ids in inputs))
        row.append(int(dist.tton(outputs["prediction_scores"])[0, -1].argmax()))
    return row[-count:]
