"""GPT-2 written for a GPU, with OneFlow's fused ops, and with loaders of its own."""

import json
import re

import oneflow as flow
from oneflow import nn

from libai.inference.generator.generation_utils import Generator
from libai.layers import Embedding, Linear, LMLogits, VocabEmbedding, build_activation
from libai.models.utils.model_loader.base_loader import ModelLoaderHuggerFace, ModelLoaderLiBai
from libai.utils import distributed as dist


class Block(nn.Module):
    def __init__(self, cfg, norm_layer, layer_idx):
        super().__init__()
        width, at = cfg.hidden_size, dict(layer_idx=layer_idx)
        self.head_size, self.dropout, self.layer_idx = width // cfg.heads, cfg.dropout, layer_idx
        self.ln_1, self.ln_2 = norm_layer(width, **at), norm_layer(width, **at)
        self.attn_c_attn = Linear(width, 3 * width, parallel="col", **at)
        self.attn_c_proj = Linear(width, width, parallel="row", skip_bias_add=True, **at)
        self.mlp_c_fc = Linear(width, 4 * width, parallel="col", **at)
        self.mlp_c_proj = Linear(4 * width, width, parallel="row", skip_bias_add=True, **at)
        self.activation = build_activation("gelu_tanh")

    def forward(self, x):
        x, p = x.to_global(placement=dist.get_layer_placement(self.layer_idx)), self.dropout * self.training
        fused = self.attn_c_attn(self.ln_1(x)).transpose(0, 1)
        scores, values = flow._C.fused_self_attention(fused, head_size=self.head_size, alpha=1.0)
        weights = flow._C.fused_scale_tril_softmax_mask_scale(
            scores, p=p, diagonal=0, tril_scale_value=self.head_size**-0.5, tril_fill_value=-1e4
        )[0]
        context = flow.matmul(weights, values).transpose(1, 2).flatten(2)
        x = x + flow._C.fused_bias_add_dropout(*self.attn_c_proj(context), p=p, axis=2)
        inner = self.activation(self.mlp_c_fc(self.ln_2(x)))
        return x + flow._C.fused_bias_add_dropout(*self.mlp_c_proj(inner), p=p, axis=2)


class Writer(nn.Module, Generator):
    def __init__(self, cfg, norm_layer, loss_func):
        super().__init__()
        self.cfg, self.loss_func = cfg, loss_func
        self.wte = VocabEmbedding(cfg.vocab_size, cfg.hidden_size)
        self.wpe = Embedding(cfg.positions, cfg.hidden_size)
        self.h = nn.ModuleList(Block(cfg, norm_layer, index) for index in range(cfg.hidden_layers))
        self.ln_f, self.head = norm_layer(cfg.hidden_size, layer_idx=-1), LMLogits(cfg.vocab_size)

    def forward(self, input_ids, labels=None):
        place = dict(placement=dist.get_layer_placement(0), sbp=dist.get_nd_sbp([flow.sbp.broadcast] * 2))
        input_ids = input_ids.to_global(placement=place["placement"])
        x = self.wte(input_ids) + self.wpe(flow.arange(input_ids.shape[1], **place).unsqueeze(0))
        for block in self.h:
            x = block(x)
        logits = self.head(self.ln_f(x), self.wte.weight)
        return {"logits": logits} if labels is None else {"lm_loss": self.loss_func(logits, labels).mean()}

    def prepare_inputs_for_generation(self, input_ids, past=None, use_cache=None):
        return {"input_ids": input_ids}


class WriterLoaderHuggerFace(ModelLoaderHuggerFace):
    def __init__(self, model, libai_cfg, pretrained_model_path, **kwargs):
        super().__init__(model, libai_cfg, pretrained_model_path, **kwargs)
        self.base_model_prefix_1, self.base_model_prefix_2 = "transformer", ""

    def _load_config_from_json(self, config_file):
        with open(config_file, encoding="utf-8") as file:
            config = json.load(file)
        for ours, theirs in dict(vocab_size="vocab_size", heads="n_head", positions="n_positions").items():
            self._update_cfg(ours, config[theirs])
        self._update_cfg_log()

    def _convert_state_dict(self, flow_state_dict, cfg):
        for old in list(flow_state_dict):
            tensor = flow_state_dict.pop(old)
            if ".c_" in old and tensor.ndim == 2:
                tensor = tensor.transpose(0, 1)
            if "c_attn" in old:
                tensor = self._fix_qkv_ordering(tensor, cfg.hidden_size // cfg.heads, cfg.heads)
            flow_state_dict[re.sub(r"\.(?=c_)", "_", old.removeprefix(f"{self.base_model_prefix_1}."))] = (
                tensor
            )
        return flow_state_dict


class WriterLoaderLiBai(ModelLoaderLiBai):
    def __init__(self, model, libai_cfg, pretrained_model_path, **kwargs):
        super().__init__(model, libai_cfg, pretrained_model_path, **kwargs)
        self.base_model_prefix_2 = ""
