import oneflow as flow
from omegaconf import OmegaConf

from libai.config import LazyCall, get_config
from libai.data.build import build_image_train_loader
from libai.optim import get_default_optimizer_params
from tests.projects.original_style.teacher.modeling import Encoder, Noise, StudentAndTeacher

encoder = LazyCall(Encoder)(img_size=8, patch_size=4, embed_dim=16, depth=2, num_heads=2, drop_rate=0.1)
model = LazyCall(StudentAndTeacher)(student=encoder, teacher=encoder)
dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_image_train_loader)(dataset=[LazyCall(Noise)()], num_workers=0)
optim = LazyCall(flow.optim.SGD)(
    params=LazyCall(get_default_optimizer_params)(clip_grad_max_norm=0.05, clip_grad_norm_type=2.0), lr=0.5
)
graph, train = get_config("common/models/graph.py").graph, get_config("common/train.py").train
graph.enabled, train.evaluation.enabled, train.checkpointer.period, train.scheduler = False, False, 2, None
train.update(train_iter=4, train_micro_batch_size=4, log_period=1)
