"""A model and loaders as a project for the original LiBai writes them, with nothing of `libai.hub`."""

import json
import re

import oneflow as flow
from omegaconf import DictConfig
from oneflow import nn

from libai.config import configurable
from libai.layers import Embedding, LayerNorm, LMLogits, TransformerLayer, VocabEmbedding
from libai.layers.attention import AttnMaskType
from libai.models.utils.model_loader.base_loader import ModelLoaderHuggerFace, ModelLoaderLiBai
from libai.utils import distributed as dist


def sizes(**changes):
    """Sizes that do not fit the tiny GPT-2, until a loader has read its config.json."""
    return DictConfig({**dict(words=8, width=8, depth=4, heads=2, length=4, dropout=0.5), **changes})


FITTING = dict(words=37, width=16, depth=2, heads=4, length=12)


class Trunk(nn.Module):
    @configurable
    def __init__(self, words, width, depth, heads, length, dropout):
        super().__init__()
        self.wte, self.wpe = VocabEmbedding(words, width), Embedding(length, width)
        self.blocks = nn.ModuleList(
            TransformerLayer(
                width, 4 * width, heads, output_dropout_prob=dropout, attn_mask_type=AttnMaskType.causal,
                layer_idx=i, activation="gelu_tanh",
            )
            for i in range(depth)
        )  # fmt: skip
        self.ln_f = LayerNorm(width, layer_idx=-1)

    @classmethod
    def from_config(cls, cfg):
        return dict(cfg)

    def forward(self, input_ids):
        place = dict(placement=dist.get_layer_placement(0), sbp=dist.get_nd_sbp([flow.sbp.broadcast] * 2))
        hidden = self.wte(input_ids) + self.wpe(flow.arange(input_ids.shape[1], **place).unsqueeze(0))
        for block in self.blocks:
            hidden = block(hidden)
        return self.ln_f(hidden)


class Writer(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.trunk, self.head = Trunk(cfg), LMLogits(cfg.words)

    def forward(self, input_ids, attention_mask=None):
        return {"prediction_scores": self.head(self.trunk(input_ids), self.trunk.wte.weight)}


class WriterLoader(ModelLoaderHuggerFace):
    NAMES = {
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "attn.c_attn": "self_attention.query_key_value",
        "attn.c_proj": "self_attention.dense",
        "mlp.c_fc": "mlp.dense_h_to_4h",
        "mlp.c_proj": "mlp.dense_4h_to_h",
    }

    def __init__(self, model, libai_cfg, pretrained_model_path, **kwargs):
        super().__init__(model, libai_cfg, pretrained_model_path, **kwargs)
        self.base_model_prefix_1 = "transformer"
        self.base_model_prefix_2 = "trunk"

    def _load_config_from_json(self, config_file):
        assert dist.is_main_process()
        with open(config_file, encoding="utf-8") as file:
            config = json.load(file)
        keys = dict(words="vocab_size", width="n_embd", depth="n_layer", heads="n_head", length="n_positions")
        for ours, theirs in {**keys, "not_in_the_cfg": "n_inner"}.items():
            self._update_cfg(ours, config[theirs])
        for key, value in self.kwargs.items():
            self._update_cfg(key, value)
        self._update_cfg_log()

    def _convert_state_dict(self, flow_state_dict, cfg):
        converted = {}
        for key, tensor in flow_state_dict.items():
            assert tensor.is_local and tensor.dtype == flow.float32
            key = key.removeprefix(self.base_model_prefix_1 + ".")
            if block := re.fullmatch(r"h\.(\d+)\.(.*)\.(weight|bias)", key):
                key = f"blocks.{block[1]}.{self.NAMES[block[2]]}.{block[3]}"
                tensor = tensor.transpose(0, 1) if tensor.ndim == 2 else tensor
                if "query_key_value" in key:
                    tensor = self._fix_qkv_ordering(tensor, cfg.width // cfg.heads, cfg.heads)
            converted[key] = tensor
        return converted


class WriterCheckpointLoader(ModelLoaderLiBai):
    def __init__(self, model, libai_cfg, pretrained_model_path, **kwargs):
        super().__init__(model, libai_cfg, pretrained_model_path, **kwargs)
        self.base_model_prefix_2 = "trunk"


class StepByStep(WriterLoader):
    """A loader with a `load` of its own, as one that adds adapters to the model has."""

    def load(self):
        state = None
        if dist.is_main_process():
            self._load_config_from_json(f"{self.pretrained_model_path}/config.json")
            state = self._load_torch_state_dict([f"{self.pretrained_model_path}/model.safetensors"], True)
            state = self._convert_state_dict(self._convert_tensors(state), self.libai_cfg)
        self.libai_cfg = dist.broadcast_py_object(self.libai_cfg, src=0)
        self.model = self.model(cfg=self.libai_cfg)
        state = self._state_dict_to_global(state, mode="pytorch")
        assert state["wte.weight"].sbp == self.model.trunk.wte.weight.sbp
        model, *lists = self._load_pretrained_model(self.model, state, self.pretrained_model_path)
        assert lists == [[], [], [], []]
        return model
