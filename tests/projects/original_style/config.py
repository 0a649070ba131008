import oneflow as flow
from modeling import Residues, Tagger
from omegaconf import DictConfig, OmegaConf

from libai.config import LazyCall, get_config
from libai.data.build import build_nlp_test_loader, build_nlp_train_loader
from libai.optim import get_default_optimizer_params
from libai.scheduler import WarmupExponentialLR

graph = get_config("common/models/graph.py").graph
train = get_config("common/train.py").train

model = LazyCall(Tagger)(cfg=DictConfig(dict(vocab_size=16, hidden_size=16, hidden_layers=2)))
optim = LazyCall(flow.optim.SGD)(params=LazyCall(get_default_optimizer_params)(), lr=0.3)

dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_nlp_train_loader)(dataset=[LazyCall(Residues)(size=32)], num_workers=1)
dataloader.test = [
    LazyCall(build_nlp_test_loader)(dataset=LazyCall(Residues)(size=size, first=100), num_workers=0)
    for size in (13, 1)
]

train.update(
    dict(
        train_micro_batch_size=2,
        global_batch_size=8,
        test_micro_batch_size=4,
        train_epoch=2,
        train_iter=0,
        log_period=1,
        warmup_ratio=0.25,
        dist=dict(
            data_parallel_size=1, tensor_parallel_size=1, pipeline_parallel_size=1, pipeline_num_layers=2
        ),
        scheduler=LazyCall(WarmupExponentialLR)(warmup_factor=0.1, gamma=0.9, warmup_method="linear"),
        evaluation=dict(enabled=True, eval_period=4, eval_iter=1e5, eval_metric="hits", eval_mode="max"),
    )
)
