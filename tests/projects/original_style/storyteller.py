"""A language model as the original LiBai's users write one: it mixes in Generator and keeps its past on itself.

Its parameters have GPT-2's names, so that the tests can hold its texts against transformers'.
"""

import oneflow as flow
from oneflow import nn

from libai.config import configurable
from libai.inference.generator.generation_utils import Generator
from libai.layers import AttnMaskType, Embedding, LayerNorm, LMLogits, TransformerLayer, VocabEmbedding
from libai.utils import distributed as dist


class Embeddings(nn.Module):
    def __init__(self, vocab_size, hidden_size, max_seq_length):
        super().__init__()
        self.token_embeddings = VocabEmbedding(vocab_size, hidden_size)
        self.position_embeddings = Embedding(max_seq_length, hidden_size)

    def forward(self, input_ids, attention_mask):
        positions = flow.clamp(flow.cumsum(attention_mask.long(), dim=1) - 1, min=0)
        return self.token_embeddings(input_ids) + self.position_embeddings(
            positions[:, -input_ids.shape[1] :]
        )


class Stack(nn.Module):
    def __init__(self, hidden_size, ffn_hidden_size, num_attention_heads, hidden_layers):
        super().__init__()
        sizes = hidden_size, ffn_hidden_size, num_attention_heads
        self.layers = nn.ModuleList(
            TransformerLayer(*sizes, attn_mask_type=AttnMaskType.causal, layer_idx=i, activation="gelu_tanh")
            for i in range(hidden_layers)
        )
        self.layernorm_f = LayerNorm(hidden_size, layer_idx=-1)


class Storyteller(nn.Module, Generator):
    @configurable
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.embeddings = Embeddings(cfg.vocab_size, cfg.hidden_size, cfg.max_seq_length)
        self.transformer = Stack(
            cfg.hidden_size, cfg.ffn_hidden_size, cfg.num_attention_heads, cfg.hidden_layers
        )
        self.lm_head = LMLogits(cfg.vocab_size)
        self.past_key_values = [None] * cfg.hidden_layers

    @classmethod
    def from_config(cls, cfg):
        return {"cfg": cfg}

    def forward(self, input_ids, attention_mask, use_cache=False):
        hidden, presents = self.embeddings(input_ids, attention_mask), []
        mask = attention_mask.unsqueeze(1).unsqueeze(1)
        for layer, past in zip(self.transformer.layers, self.past_key_values, strict=True):
            hidden = layer(hidden, mask, past_key_value=past, use_cache=use_cache)
            if use_cache:
                hidden, present = hidden
                presents.append(present)
        if use_cache:
            self.past_key_values = presents
        hidden = self.transformer.layernorm_f(hidden)
        return {"logits": self.lm_head(hidden, self.embeddings.token_embeddings.weight)}

    def prepare_inputs_for_generation(self, input_ids, past=None, attention_mask=None, use_cache=None):
        if past is not None:
            input_ids, self.past_key_values = input_ids[:, -1:], past
        return {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": use_cache}

    def _reorder_cache(self, beam_idx):
        reordered = []
        for layer_idx, past in enumerate(self.past_key_values):
            index = beam_idx.to_global(placement=dist.get_layer_placement(layer_idx))
            reordered.append(tuple(x.index_select(0, index) for x in past))
        return reordered
