"""A model as a user would write it, with no thought of layouts and with each trap for a pipeline in it."""

import oneflow as flow
from oneflow import nn

from libai import layers, models
from libai.layers.adopt import wrap_forward
from libai.models.gpt_model import GPTForPreTraining, GPTLoss
from libai.models.utils import init_method_normal
from libai.utils import distributed as dist

WIDTH = 16


class Block(nn.Module):
    def __init__(self, dropout, layer_idx, on_self):
        super().__init__()
        self.layer_idx, self.on_self = layer_idx, on_self
        self.decoder = layers.TransformerLayer(
            WIDTH,
            32,
            2,
            True,
            dropout,
            dropout,
            dropout,
            init_method=init_method_normal(0.1),
            layer_idx=layer_idx,
        )
        self.plain = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout)
        )
        self.gain = nn.Parameter(flow.full((WIDTH,), 0.5))

    def forward(self, x, mask, memory):
        x = self.decoder(x, mask, memory, mask)
        if self.on_self:
            self.penalty = (x * x).mean()  # left on a block that may be recomputed
        else:
            layers.step_context().add_loss("block", (x * x).mean() / 4)
            layers.step_context().log("block_mean", x.mean())
        return x + self.gain * self.plain(x)


class UserModel(nn.Module):
    def __init__(self, hidden_layers=4, dropout=0.0, on_self=False):
        """With `on_self`, extra losses are kept in attributes, and not given to the step context."""
        super().__init__()
        self.on_self = on_self
        self.tokens = layers.VocabEmbedding(65, WIDTH, padding_idx=3, init_method=nn.init.xavier_uniform_)
        self.memory = layers.Conv1D(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Block(dropout, index, on_self) for index in range(hidden_layers)])
        self.norm = layers.RMSLayerNorm(WIDTH, layer_idx=-1)
        self.up = layers.Linear(WIDTH, 32, parallel="col", layer_idx=-1)
        self.down = layers.Linear(32, WIDTH, parallel="row", layer_idx=-1)
        nn.init.normal_(self.up.weight, std=0.2)  # on a tensor that is already split
        self.head, self.loss = layers.LMLogits(65, bias=True), layers.ParallelCrossEntropyLoss()

    def forward(self, input_ids, labels):
        x = first = self.tokens(input_ids)
        memory = self.memory(x)  # made in the first stage, read in all
        penalty = (memory * memory).mean()
        if self.on_self:
            self.penalty = penalty  # kept on self from the first stage to the last
        mask = (input_ids % 5 != 0).unsqueeze(1).unsqueeze(1)
        for block in self.blocks:
            x = block(x, mask, memory)
        x = self.norm(x + first.to_global(placement=dist.get_layer_placement(-1)))
        logits = self.head(self.down(flow.relu(self.up(x))) + x, self.tokens.weight)
        lm_loss = layers.token_mean(self.loss(logits, labels), labels)
        if not self.on_self:
            return {"lm_loss": lm_loss, "penalty_loss": penalty}
        return {"lm_loss": lm_loss, "penalty_loss": self.penalty, "block_loss": self.blocks[0].penalty}


def _with_own_parts(model):
    """Parts that compute what they did, but which no fused path may stand in for."""
    for module in model.modules():
        if isinstance(module, layers.Embedding | models.T5Model):
            wrap_forward(module, lambda forward, args, kwargs: forward(*args, **kwargs))
    return model


def own_bert(cfg):
    return _with_own_parts(models.BertForPreTraining(cfg))


def own_t5(cfg):
    return _with_own_parts(models.T5ForPreTraining(cfg))


class Staged(GPTForPreTraining):
    """With the method that models for the original LiBai have."""

    @staticmethod
    def set_pipeline_stage_id(model):
        for block in model.modules():
            module = block.to(nn.Module)
            if isinstance(module, layers.TransformerLayer | layers.LMLogits | GPTLoss):
                layer_idx = getattr(module, "layer_idx", -1)
                stage = dist.get_dist_util().get_layer_stage_id(layer_idx)
                block.to(nn.graph.GraphModule).set_stage(stage, dist.get_layer_placement(layer_idx))
