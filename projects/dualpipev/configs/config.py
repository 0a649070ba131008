"""The same model under the trainer: bash train.sh tools/train_net.py projects/dualpipev/configs/config.py 4"""

from configs.common.models.graph import graph
from configs.common.train import train
from libai.config import LazyCall
from libai.data import build_nlp_train_loader
from libai.optim import get_default_optimizer_params
from libai.runtime import flow
from libai.scheduler import WarmupMultiStepLR
from projects.dualpipev.modeling import LargestFeature, build_model

model = LazyCall(build_model)(width=32, depth=8)
dataloader = dict(
    train=LazyCall(build_nlp_train_loader)(
        dataset=LazyCall(LargestFeature)(size=80, positions=4, width="${model.width}"), num_workers=0
    )
)
optim = LazyCall(flow.optim.SGD)(params=LazyCall(get_default_optimizer_params)(), lr=0.1)

train.output_dir = "output/dualpipev"
train.train_iter = 5
train.log_period = 1
train.global_batch_size = 80
train.train_micro_batch_size = 2
train.scheduler = LazyCall(WarmupMultiStepLR)(warmup_factor=1.0, milestones=[0.4, 0.8], gamma=0.5)
train.evaluation.enabled = False
train.dist.pipeline_parallel_size = 4
train.dist.pipeline_schedule = "dualpipev"
