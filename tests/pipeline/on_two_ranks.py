"""A rank's script: what the runner promises besides equal losses."""

import sys

import numpy as np
import pytest

from libai import layers
from libai.checkpoint import Checkpointer
from libai.errors import ConfigError, ModelError
from libai.layers.update import Update
from libai.optim.update import apply_gradients
from libai.parallel import shards
from libai.pipeline import Action, LayerDesc, PipelineLayer, register_schedule, stage_owners
from libai.pipeline.runner import Runner
from libai.runtime import flow, nn
from libai.utils import distributed as dist

RNG = np.random.default_rng(0)


@register_schedule("last_first")
def last_first(rank, ranks, micro_batches, chunks):
    yield from (Action("F", rank, m) for m in range(micro_batches))
    yield from (Action(kind, rank, m) for kind in "IW" for m in reversed(range(micro_batches)))


def lay_out(schedule):
    layout = dict(pipeline_parallel_size=2, pipeline_num_layers=4, pipeline_schedule=schedule)
    dist.setup_dist_util(layout, stage_owners=stage_owners(schedule, 2))


def placed(array):
    local = flow.tensor(array, dtype=flow.float32)
    return shards.from_local(local, local.shape, dist.get_layer_placement(0), dist.get_broadcast_sbp())


class Chain(nn.Module):
    def __init__(self, trap):
        super().__init__()
        flow.manual_seed(0)
        self.trap, self.kept = trap, []
        self.layers = nn.ModuleList([layers.Linear(4, 4, layer_idx=i) for i in range(4)])
        self.layers[0].requires_grad_(trap != "frozen start")

    def forward(self, x):
        x = first = self.layers[0](x)
        if self.trap == "list on self":
            self.kept[:] = [x]
        for layer in self.layers[1:]:
            if self.trap == "weight's placement":
                x = x.to_global(placement=layer.weight.placement)
            if self.trap == "function":
                x = flow.to_global(x, placement=dist.get_layer_placement(layer.layer_idx))
                x += 1
            x = flow.tanh(layer(x))
        if self.trap == "back to the first stage":
            x = self.layers[0](x)
        if self.trap == "there and back again":
            x = self.layers[3](self.layers[0](x)) + first.to_global(placement=dist.get_layer_placement(-1))
        if self.trap == "no move" and x.placement == first.placement:
            x = x * first
        return {"loss": (x * x).mean()}


def gradients(model):
    found = [dist.tton(p.grad) for p in model.parameters() if p.requires_grad]
    for p in model.parameters():
        p.grad = None
    return np.concatenate([g.ravel() for g in found])


for schedule in "1f1b", "dualpipev", "last_first":
    lay_out(schedule)
    for trap in (
        "frozen start",
        "weight's placement",
        "function",
        "back to the first stage",
        "there and back again",
        "no move",
    ):
        model = Chain(trap)
        runner = Runner(model)
        for length in 3, 5:  # it may change from one update to the next
            batches = [{"x": placed(RNG.normal(size=(2, length, 4)))} for _ in range(4)]
            for batch in batches:
                (model(**batch)["loss"] / 4).backward()
            expected = gradients(model)
            runner(Update(batches))
            np.testing.assert_allclose(gradients(model), expected, atol=1e-6, err_msg=f"{schedule}, {trap}")
    with pytest.raises(ModelError, match="Chain.kept is a list"):
        Runner(Chain("list on self"))(Update(batches))

# A rank holds its own stages' parameters.
lay_out("dualpipev")
model = Chain(None)
held = [index for index, layer in enumerate(model.layers) if layer.weight.to_local().numel()]
assert held == [[0, 3], [1, 2]][dist.get_rank()]
Runner(model)(Update(batches))
assert layers.WeightGradStore.pending() == 0 and apply_gradients(flow.optim.SGD(model.parameters(), 0.1)) > 0

described = [LayerDesc(nn.Linear, 4, 4), flow.tanh, LayerDesc(layers.Linear, 4, 4), nn.Linear(4, 3)]
with pytest.raises(ConfigError, match="use_dualpipev=False, but train.dist.pipeline_schedule is dualpipev"):
    PipelineLayer(described, use_dualpipev=False)
with pytest.raises(ConfigError, match="num_stages=4, but train.dist.pipeline_parallel_size is 2"):
    PipelineLayer(described, num_stages=4)
dist.setup_dist_util({})
with pytest.raises(ConfigError, match="4 stages .* only 3 layers"):
    PipelineLayer(described[:3], num_stages=2, use_dualpipev=True)
model = PipelineLayer(described, nn.CrossEntropyLoss(), num_stages=2, use_dualpipev=True, micro_batch_size=2)
assert (model.mesh.pipeline_parallel_size, dist.get_pipeline_parallel_size()) == (2, 1)
optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
x, y = RNG.normal(size=(8, 4)).astype(np.float32), RNG.integers(3, size=8)
with pytest.raises(ConfigError, match="micro-batches"):
    model.train_batch([x[:6], y[:6]], optimizer)
w = [dist.tton(p).astype(np.float64) for p in model.parameters()]
scores = (np.tanh(x @ w[0].T + w[1]) @ w[2].T + w[3]) @ w[4].T + w[5]
losses = [model.train_batch([x, y], optimizer).item() for _ in range(2)]
assert losses[0] == pytest.approx((np.log(np.exp(scores).sum(1)) - scores[range(8), y]).mean(), rel=1e-5)
assert losses[1] < losses[0]


# A loop of one's own that is resumed draws the dropout masks of the unbroken one.
def with_dropout():
    flow.manual_seed(1)
    described = [LayerDesc(layers.Linear, 4, 4), nn.Dropout(0.5), LayerDesc(layers.Linear, 4, 3)]
    model = PipelineLayer(described, nn.CrossEntropyLoss(), num_stages=2, micro_batch_size=2)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    checkpointer = Checkpointer(model, sys.argv[1], optimizer=optimizer)
    return lambda: model.train_batch([x, y], optimizer).item(), checkpointer


dist.setup_dist_util({})
step, checkpointer = with_dropout()
step()
checkpointer.save("first")
unbroken = [step(), step()]
step, checkpointer = with_dropout()
checkpointer.resume_or_load()
assert [step(), step()] == unbroken
