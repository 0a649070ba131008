"""A config that builds objects: a partial, a loss module, and a collator of a class that it defines."""

from functools import partial

from omegaconf import DictConfig, OmegaConf

from libai.config import LazyCall, get_config
from libai.data.build import build_nlp_train_loader
from libai.data.datasets import GPT2Dataset
from libai.data.structures import Instance
from libai.layers import LayerNorm, ParallelCrossEntropyLoss
from tests.projects.original_style.writer.modeling import Writer


class Shortening:
    def __init__(self, length):
        self.length = length

    def __call__(self, samples):
        for sample in samples:
            for field in sample.get_fields().values():
                field.tensor = field.tensor[: self.length]
        return Instance.stack(samples)


cfg = DictConfig(
    dict(
        vocab_size=20,
        hidden_size=16,
        hidden_layers=2,
        heads=2,
        positions=10,
        dropout=0.1,
        is_encoder_decoder=False,
        use_cache=False,
        pad_token_id=0,
        eos_token_id=None,
    )
)
model = LazyCall(Writer)(
    cfg=cfg, norm_layer=partial(LayerNorm, eps=1e-5), loss_func=ParallelCrossEntropyLoss()
)

dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_nlp_train_loader)(
    dataset=[
        LazyCall(GPT2Dataset)(
            name="gpt",
            tokenizer=None,
            data_prefix="chinese_text_sentence",
            indexed_dataset=None,
            max_seq_length=8,
        )
    ],
    collate_fn=Shortening(6),
    num_workers=0,
)

optim, train = get_config("common/optim.py").optim, get_config("common/train.py").train
graph = get_config("common/models/graph.py").graph
optim.lr, graph.enabled, train.evaluation.enabled = 0.01, False, False
train.update(train_iter=3, train_micro_batch_size=2, global_batch_size=4, log_period=1)
