"""Optimizers and hooks as PyTorch users write them. None of them knows about layouts."""

from collections import defaultdict

from libai.engine import hooks
from libai.runtime import flow


class Muon(flow.optim.Optimizer):
    """Momentum whose matrices are orthogonalised, which takes norms and products of whole matrices."""

    def __init__(self, params, lr, momentum=0.9):
        super().__init__(params, defaults=dict(lr=lr, momentum=momentum))

    @flow.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                if len(state) == 0:
                    state["average"] = flow.zeros_like(p, memory_format=flow.preserve_format)
                x = state["average"].lerp_(p.grad, 1 - group["momentum"])
                if p.ndim == 2:
                    x = x / (x.norm() + 1e-7)
                    for _ in range(3):
                        x = 1.5 * x - 0.5 * x @ x.mT @ x
                p.sub_(x, alpha=group["lr"])


class TorchAdam(flow.optim.Optimizer):
    """AMSGrad through `p.data`, with a local tensor as each parameter's count of steps."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                if p not in self.state:
                    self.state[p] = dict(step=flow.tensor(0.0), **{k: flow.zeros_like(p.data) for k in "mvw"})
                state, gradient = self.state[p], p.grad.data
                state["step"] += 1
                state["m"].mul_(0.9).add_(gradient, alpha=0.1)
                state["v"].mul_(0.99).addcmul_(gradient, gradient, value=0.01)
                flow.max(state["w"], state["v"], out=state["w"])
                scale = (state["w"] / (1 - 0.99 ** state["step"])).sqrt_().add_(1e-3)
                p.data.addcdiv_(state["m"], scale, value=-group["lr"] / (1 - 0.9 ** state["step"].item()))


class Factored(flow.optim.Optimizer):
    """Adafactor's idea: state of other shapes, made as local tensors, and a Python number."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, squares = self.state[p], p.grad.reshape(len(p), -1) ** 2 + 1e-4
                if not state:
                    state["rows"] = flow.zeros(squares.shape[0], device=p.device)
                    state["columns"] = flow.zeros(squares.shape[1]).to(squares)
                state["count"] = state.get("count", 0) + 1
                state["rows"].add_(squares.mean(1))
                state["columns"].add_(squares.mean(0))
                scale = flow.outer(state["rows"] / state["rows"].mean(), state["columns"] / state["count"])
                p.data = p.data - group["lr"] * p.grad * scale.rsqrt().view_as(p)


class Normalised(flow.optim.Optimizer):
    """Divides by a running norm of all gradients, which it keeps in a group, and keeps gradients without cloning."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr, total=0.0))
        self.last = {}

    def step(self):
        trained = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = flow.stack([p.grad.norm() for p, _ in trained]).norm()
        self.param_groups[0]["total"] += norm.item()
        self.state["norm"] = 0.5 * (norm + self.state.get("norm", 1.0))
        for p, group in trained:
            direction = p.grad + 0.5 * self.last.get(id(p), 0)
            p.add_(direction / (self.state["norm"] + self.param_groups[0]["total"]), alpha=-group["lr"])
            self.last[id(p)] = p.grad


class Smooth(flow.optim.Optimizer):
    """Says what it needs, and so works on shards."""

    elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    def initial_state(self, group):
        return {"squares": 0.5}

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                squares = self.state[p]["squares"].add_(p.grad**2)
                assert squares.sbp == p.sbp == p.grad.sbp
                p.sub_(group["lr"] * p.grad / squares.sqrt())


class Centred(flow.optim.AdamW):
    """A stock optimizer whose new step is no longer element-wise, with state of its own beside its parent's."""

    def __init__(self, params, lr):
        super().__init__(params, lr, eps=1e-3)
        self._calls = [0]

    def step(self, closure=None):
        self._calls[0] += 1
        for p in self.state.keys():  # noqa: SIM118
            if p.grad is not None and p.ndim == 2:
                p.grad.sub_(p.grad.mean(1, keepdim=True) / self._calls[0])
        return super().step(closure)

    def state_dict(self):
        return {"base": super().state_dict(), "calls": self._calls[0]}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])
        self._calls[0] = state["calls"]


class Counting(flow.optim.SGD):
    """Its count is in an object that only its own `state_dict` knows about, which leaves out the momentum."""

    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.5)
        self.counter = type("Counter", (), {"value": 0})()

    def step(self):
        self.counter.value += 1
        for group in self.param_groups:
            group["weight_decay"] = 1 / self.counter.value
        super().step()

    def state_dict(self):
        return {"count": self.counter.value}

    def load_state_dict(self, state):
        self.counter.value = state["count"]


class Lookahead(flow.optim.Optimizer):
    """A wrapper that never calls its parent's constructor, and whose `state_dict` forgets its own state."""

    def __init__(self, params, lr):
        self.optimizer = flow.optim.Adam(params, lr, eps=1e-3)
        self.param_groups, self.state, self.count = self.optimizer.param_groups, defaultdict(dict), 0
        self.first = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self, closure=None):
        self.optimizer.step(closure)
        self.count += 1
        for p, first in zip(self.param_groups[0]["params"], self.first, strict=False):
            first.lerp_(p.data, 0.5)
            p.data.lerp_(first, 0.1)
        for p in (p for group in self.param_groups for p in group["params"] if self.count % 2 == 0):
            slow = self.state[p].setdefault("slow", p.data.clone())
            p.data.copy_(slow.add_(p.data - slow, alpha=0.5))

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


class Combined(flow.optim.Optimizer):
    """Muon for matrices and Adagrad for the rest."""

    def __init__(self, params, lr):
        members = [p for group in params for p in group["params"]]
        matrices, vectors = ([p for p in members if p.ndim == ndim] for ndim in (2, 1))
        self.optimizers = [Muon(matrices, lr), flow.optim.Adagrad(vectors, lr, initial_accumulator_value=0.1)]
        super().__init__([group for inner in self.optimizers for group in inner.param_groups], {})

    def step(self):
        for inner in self.optimizers:
            inner.step()


class Averages(hooks.HookBase):
    """Averages of the weights in the three usual forms, which it feeds back so that they show in the losses."""

    def __init__(self):
        self.listed = self.one = None
        self.total = 0

    def before_train(self):
        self.named = {name: p.detach().clone() for name, p in self.trainer.model.named_parameters()}

    def after_step(self):
        model = self.trainer.model
        with flow.no_grad():
            self.listed = self.listed or [p.clone() for p in reversed(list(model.parameters()))]
            for (name, p), average in zip(model.named_parameters(), reversed(self.listed), strict=True):
                self.named[name].mul_(0.5).add_(p, alpha=0.5)
                average.lerp_(p, 0.25)
                p.copy_(0.8 * p + 0.1 * self.named[name] + 0.1 * average)
            weight = model.second.weight
            self.one = weight.clone() if self.one is None else 0.5 * (self.one + weight)
            self.total = self.total + (weight * self.one).sum()
            weight.mul_(1 - 0.001 * self.total)

    def state_dict(self):
        return {"named": self.named, "listed": self.listed, "one": self.one, "total": self.total}

    def load_state_dict(self, state):
        for name, value in state["named"].items():
            self.named[name].copy_(value)
        self.listed, self.one, self.total = state["listed"], state["one"], state["total"]


def edit_once(trainer):
    """Each edit is made in one iteration only, so a run that resumes later has only the checkpoint to go by."""
    if trainer.iter == 1:
        trainer.model.first.requires_grad_(True)
        for group in trainer.optimizer.param_groups:
            group["lr"] *= 2
    if trainer.iter == 2:
        trainer.model.head.bias.requires_grad = False
        if scheduler := trainer.lr_scheduler:
            scheduler.base_lrs[0] *= 0.5
    if trainer.iter == 4:
        trainer.model.embedding.weight.requires_grad = True
