"""A tagger as the original LiBai's users write one: it places and moves its tensors itself."""

import oneflow as flow
from oneflow import nn

from libai.config import configurable
from libai.data.structures import DistTensorData, Instance
from libai.layers import LayerNorm, Linear, ParallelCrossEntropyLoss, TransformerLayer, VocabEmbedding
from libai.layers.embedding import Embedding
from libai.models.utils import init_method_normal, scaled_init_method_normal
from libai.utils import distributed as dist


class Residues(flow.utils.data.Dataset):
    """Random tokens, each tagged with its remainder by 4."""

    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def __len__(self):
        return self.size

    def __getitem__(self, idx):
        ids = [(7 * (self.first + idx) + 3 * place * place) % 16 for place in range(8)]
        return Instance(
            input_ids=DistTensorData(flow.tensor(ids, dtype=flow.long)),
            attention_mask=DistTensorData(flow.tensor([1] * 7 + [idx % 2], dtype=flow.bool)),
            labels=DistTensorData(flow.tensor([x % 4 for x in ids], dtype=flow.long), placement_idx=-1),
        )


class Embeddings(nn.Module):
    def __init__(self, vocab_size, hidden_size, init_method):
        super().__init__()
        self.words = VocabEmbedding(vocab_size, hidden_size, init_method=init_method)
        self.positions = Embedding(8, hidden_size, init_method=init_method)
        self.dropout = nn.Dropout(0.1)
        self.position_ids = flow.arange(
            8,
            dtype=flow.long,
            sbp=dist.get_nd_sbp([flow.sbp.broadcast, flow.sbp.broadcast]),
            placement=dist.get_layer_placement(0),
        ).unsqueeze(0)

    def forward(self, input_ids):
        position_ids = self.position_ids.expand_as(input_ids).to_global(sbp=input_ids.sbp)
        return self.dropout(self.words(input_ids) + self.positions(position_ids))


class Head(nn.Module):
    def __init__(self, hidden_size, init_method):
        super().__init__()
        self.gain = nn.Parameter(
            flow.empty(
                hidden_size,
                dtype=flow.float32,
                placement=dist.get_layer_placement(-1),
                sbp=dist.get_nd_sbp([flow.sbp.broadcast, flow.sbp.broadcast]),
            )
        )
        nn.init.normal_(self.gain, mean=1.0, std=0.1)
        self.norm = LayerNorm((hidden_size,), layer_idx=-1)
        self.dense = Linear(hidden_size, 4, parallel="col", init_method=init_method, layer_idx=-1)
        self.loss = ParallelCrossEntropyLoss()

    def forward(self, hidden, labels):
        hidden = hidden.to_global(placement=dist.get_layer_placement(-1))
        logits = self.dense(self.norm(hidden) * self.gain)
        if not self.training:
            return {"prediction_scores": logits.to_global(sbp=dist.get_hidden_sbp())}
        loss = self.loss(logits, labels).mean()
        return {"tag_loss": loss.to_global(sbp=dist.get_nd_sbp([flow.sbp.partial_sum, flow.sbp.broadcast]))}


class Tagger(nn.Module):
    @configurable
    def __init__(self, vocab_size, hidden_size, hidden_layers):
        super().__init__()
        init, scaled = init_method_normal(0.1), scaled_init_method_normal(0.1, hidden_layers)
        self.embeddings = Embeddings(vocab_size, hidden_size, init)
        self.layers = nn.ModuleList(
            TransformerLayer(
                hidden_size, 32, 2, init_method=init, output_layer_init_method=scaled, layer_idx=i
            )
            for i in range(hidden_layers)
        )
        self.head = Head(hidden_size, init)

    @classmethod
    def from_config(cls, cfg):
        return {key: cfg[key] for key in ("vocab_size", "hidden_size", "hidden_layers")}

    def forward(self, input_ids, attention_mask, labels=None):
        mask = (attention_mask.unsqueeze(1) * attention_mask.unsqueeze(2)).unsqueeze(1)
        hidden = self.embeddings(input_ids)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.head(hidden, labels)

    @staticmethod
    def set_pipeline_stage_id(model):
        for block in model.modules():
            module = block.to(nn.Module)
            if isinstance(module, Embeddings | TransformerLayer | Head):
                index = -1 if isinstance(module, Head) else getattr(module, "layer_idx", 0)
                stage = dist.get_dist_util().get_layer_stage_id(index)
                block.to(nn.graph.GraphModule).set_stage(stage, dist.get_layer_placement(index))
