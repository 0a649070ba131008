"""A stack of feed-forward experts, each of which computes only the tokens that were routed to it.

Outside, tensors are global and have fixed shapes. Inside, each rank works on local rows, whose number depends on
the routing. That region is one node for autograd, with a backward pass of its own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from libai import kernels, parallel
from libai.errors import ConfigError
from libai.kernels import bfloat16
from libai.kernels.grouped import grouped_outer, grouped_product, mix_rows, row_dots
from libai.kernels.half_products import keeping_exemption
from libai.kernels.handover import handed_over
from libai.kernels.table import choose
from libai.layers.activation import build_activation
from libai.layers.dispatch import Dispatch
from libai.layers.initializers import ByMatrix, InitMethod
from libai.layers.parameters import create_parameter
from libai.layers.weight_grad import WeightGradStore
from libai.parallel import shards
from libai.parallel.experts import expert_group, stack_sbp
from libai.parallel.mesh import divisors
from libai.runtime import flow, nn, private

# The tensor ranks share the inner features: the outputs of `gate` and `up`, and the inputs of `down`.
_INNER = dict(gate=flow.sbp.split(1), up=flow.sbp.split(1), down=flow.sbp.split(2))


class Experts(nn.Module):
    """The routed experts of a `MixtureOfExperts`, which has the arguments.

    `gate` and `up` are [experts, ffn_hidden_size, hidden_size], and `down` is [experts, hidden_size,
    ffn_hidden_size]. Without a gate, `gate` is None.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        activation: str,
        gated: bool,
        init_method: InitMethod,
        output_layer_init_method: InitMethod,
        layer_idx: int,
    ) -> None:
        super().__init__()
        _check_sizes(num_experts, ffn_hidden_size)
        self.activation_func = build_activation(activation)

        def stack(name: str, outputs: int, inputs: int, init: InitMethod) -> nn.Parameter:
            shape = num_experts, outputs, inputs
            return create_parameter(
                shape, ByMatrix(init), layer_idx, _INNER[name], may_be_narrow=True, of_experts=True
            )

        self.gate = stack("gate", ffn_hidden_size, hidden_size, init_method) if gated else None
        self.up = stack("up", ffn_hidden_size, hidden_size, init_method)
        self.down = stack("down", hidden_size, ffn_hidden_size, output_layer_init_method)

    def forward(self, x: flow.Tensor, weights: flow.Tensor, chosen: np.ndarray | None) -> flow.Tensor:
        """The weighted sum of each token's experts, as a partial sum over the tensor ranks.

        `x` [..., hidden_size] and `weights` [..., k] lie alike, with whole features on each rank. `chosen` is
        [tokens, k] for this rank's tokens, and None on a rank of another pipeline stage.
        """
        stacks = {name: stack for name in _INNER if (stack := getattr(self, name)) is not None}
        # Without a gradient to pass on to `x`, no backward pass would reach experts that deferred.
        defers = WeightGradStore.enabled and x.requires_grad
        call = _Call(stacks, self._activate, x, chosen, defers, self._is_swiglu())
        inputs = (x, weights) if defers else (x, weights, *stacks.values())
        return private.apply_function("Experts", call.forward, keeping_exemption(call.backward), *inputs)

    def _is_swiglu(self) -> bool:
        return self.gate is not None and type(self.activation_func) is nn.SiLU

    def _activate(self, *inner: flow.Tensor) -> flow.Tensor:
        if len(inner) == 1:
            return self.activation_func(*inner)
        gate, up = inner
        return kernels.swiglu(gate, up) if self._is_swiglu() else self.activation_func(gate) * up

    def extra_repr(self) -> str:
        return "num_experts={}, ffn_hidden_size={}, hidden_size={}".format(*self.up.shape)


def _check_sizes(num_experts: int, ffn_hidden_size: int) -> None:
    mesh = parallel.get_mesh()
    if num_experts % mesh.expert_parallel_size:
        fits = [size for size in divisors(mesh.data_parallel_size) if num_experts % size == 0]
        raise ConfigError(
            f"{num_experts} experts do not divide among train.dist.expert_parallel_size={mesh.expert_parallel_size} "
            f"ranks. With a data-parallel size of {mesh.data_parallel_size}, use one of these expert sizes: {fits}."
        )
    if ffn_hidden_size < mesh.tensor_parallel_size:
        raise ConfigError(
            f"Experts of inner width {ffn_hidden_size} cannot be shared by train.dist.tensor_parallel_size="
            f"{mesh.tensor_parallel_size} ranks. Use a tensor size of at most {ffn_hidden_size}."
        )


class _Call:
    """One forward pass through the experts, and what its backward pass needs.

    The ranks of other pipeline stages compute nothing, but make the same global tensors, so that autograd has the
    same graph on every rank.
    """

    def __init__(
        self,
        stacks: dict[str, nn.Parameter],
        activate: Callable[..., flow.Tensor],
        x: flow.Tensor,
        chosen: np.ndarray | None,
        defers: bool,
        is_swiglu: bool,
    ) -> None:
        self._stacks, self._activate, self._defers = stacks, activate, defers
        self._rounds = bfloat16.in_use(x)
        self._is_swiglu = is_swiglu
        # The inner features then stay in bfloat16, for which SwiGLU has a kernel.
        self._narrow = self._rounds and is_swiglu
        self._first = [name for name in stacks if name != "down"]
        self._dispatch = None
        if chosen is not None:
            self._dispatch = Dispatch(chosen, stacks["up"].shape[0], expert_group(x.placement))
        self._is_idle = self._dispatch is None or not self._dispatch.counts.any()
        # Ranks that were given the same tokens, as in generation, must not add up their gradients.
        whole = {axis for axis, sbp in parallel.sbp_by_axis(x).items() if sbp == flow.sbp.broadcast}
        self._copies = math.prod(map(parallel.get_mesh().size, whole - {"tensor"}))

    def forward(self, ctx: Any, x: flow.Tensor, weights: flow.Tensor, *_: flow.Tensor) -> flow.Tensor:
        ctx.save_for_backward(x, weights)
        if (dispatch := self._dispatch) is None:
            return _partial_like(x, None)
        rows = dispatch.to_experts(_rows_of(x))
        product = functools.partial(self._product, self._held(x.dtype), transposed=True)
        if not self._is_idle:
            self._rows = self._operand(rows)
            self._inner = [product(name, self._rows, narrow=self._narrow) for name in self._first]
            rows = product("down", self._activate(*self._inner)).to(x.dtype)
        self._results = dispatch.to_tokens(rows)
        return _partial_like(x, mix_rows(self._results, dispatch.slots, _rows_of(weights)))

    def backward(self, ctx: Any, dy: flow.Tensor) -> tuple[flow.Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        dy, dx, dweights = dy.to_global(sbp=x.sbp), None, None
        factors: dict[str, Sequence[flow.Tensor]] = {}  # for each stack, its output's gradient and its input
        if (dispatch := self._dispatch) is not None:
            dweights = row_dots(self._results, dispatch.slots, _rows_of(dy))
            drows = dispatch.to_experts(_rows_of(dy), _rows_of(weights))
            product = functools.partial(self._product, self._held(x.dtype), transposed=False)
            if not self._is_idle:
                drows = self._operand(drows)
                active, dinner = self._activate_back(product("down", drows, narrow=self._narrow))
                factors = {name: (each, self._rows) for name, each in zip(self._first, dinner, strict=True)}
                terms = list(map(product, self._first, dinner))
                factors["down"] = drows, active
                drows = functools.reduce(flow.add, terms).to(x.dtype)
            dx = mix_rows(dispatch.to_tokens(drows), dispatch.slots)
        gradients = _partial_like(x, dx), _partial_like(weights, dweights)
        if not self._defers:
            return *gradients, *(self._gradient(name, factors.get(name)) for name in self._stacks)
        for name, stack in self._stacks.items():
            if stack.requires_grad:
                work = functools.partial(self._accumulate, name, factors.get(name))
                WeightGradStore.put_or_run(keeping_exemption(work))
        return gradients

    def _activate_back(self, dactive: flow.Tensor) -> tuple[flow.Tensor, Sequence[flow.Tensor]]:
        """The activations, which are cheaper to compute again than to keep, and the gradients of their inputs."""
        inner = self._inner
        dactive = dactive.to(inner[0].dtype)
        if self._is_swiglu and (kernel := choose("swiglu_gradients", *inner)):
            return self._activate(*inner), kernel(dactive, *inner)  # autograd would copy all three gradients
        leaves = [each.detach().requires_grad_() for each in inner]
        with flow.enable_grad():
            active = self._activate(*leaves)
        private.backward([active], [dactive.to(active.dtype)])
        return active.detach(), [leaf.grad for leaf in leaves]

    def _operand(self, x: flow.Tensor) -> flow.Tensor:
        """Under mixed precision on a CPU, what several products read is rounded once."""
        return bfloat16.rounded(x) if self._rounds else x

    def _held(self, dtype: Any) -> dict[str, flow.Tensor]:
        """This rank's experts. ZeRO 3 gathers them for each pass, and a frozen 16-bit stack is widened."""
        dtype = flow.bfloat16 if self._rounds else dtype
        return {
            name: self._operand(stack).detach().to_global(sbp=stack_sbp(_INNER[name])).to_local().to(dtype)
            for name, stack in self._stacks.items()
        }

    def _product(
        self,
        held: dict[str, flow.Tensor],
        name: str,
        rows: flow.Tensor,
        transposed: bool,
        narrow: bool = False,
    ) -> flow.Tensor:
        assert self._dispatch is not None
        return grouped_product(rows, held[name], self._dispatch.counts, transposed, narrow)

    def _gradient(self, name: str, factors: Sequence[flow.Tensor] | None) -> flow.Tensor | None:
        stack = self._stacks[name]
        if not stack.requires_grad:
            return None
        sbp = stack_sbp(_INNER[name], among_copies=flow.sbp.partial_sum)
        gradient = flow.empty(stack.shape, dtype=stack.dtype, placement=stack.placement, sbp=sbp)
        if self._dispatch is not None:
            own = gradient.to_local()
            if factors is None:
                own.zero_()
            else:
                grouped_outer(factors[0], factors[1], self._dispatch.counts, own)
            if self._copies > 1:
                own.mul_(1 / self._copies)
        is_sharded = not parallel.same_sbp(stack.sbp, stack_sbp(_INNER[name]))
        return gradient.to_global(sbp=stack.sbp) if is_sharded else handed_over(gradient, stack)

    def _accumulate(self, name: str, factors: Sequence[flow.Tensor] | None) -> None:
        self._stacks[name].backward(self._gradient(name, factors))


def _rows_of(x: flow.Tensor) -> flow.Tensor:
    local = x.detach().to_local()
    return local.reshape(local.numel() // x.shape[-1], x.shape[-1])


def _partial_like(like: flow.Tensor, rows: flow.Tensor | None) -> flow.Tensor:
    """`rows` as a global tensor that lies as `like` does, but of which the tensor ranks hold partial sums."""
    local = like.detach().to_local()
    local = local if rows is None else rows.to(like.dtype).reshape(local.shape)
    return shards.from_local(
        local, like.shape, like.placement, parallel.sbp_like(like, tensor=flow.sbp.partial_sum)
    )
