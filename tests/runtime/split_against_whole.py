"""A rank's script: each op of the menu on split and partial global tensors, against local ones, with gradients.

Its arguments are a file for the results and a JSON list of [op, sizes, seed]. The seed's remainder chooses the first
argument's SBP, so that consecutive seeds go through all of them.
"""

import inspect
import itertools
import json
import sys
from pathlib import Path

import numpy as np

from libai.runtime import flow
from tests.runtime.ops_menu import ARGUMENTS, OPS, REFERENCES

WHOLE, PARTIAL = flow.sbp.broadcast, flow.sbp.partial_sum
MESH = np.arange(flow.env.get_world_size())
MESH = MESH.reshape(2, 2) if len(MESH) == 4 else MESH


def arguments_of(op):
    return [name for name in inspect.signature(OPS[op]).parameters if name in ARGUMENTS]


def signatures(name, mesh_axes):
    """Every way for that argument to lie. Only floating-point tensors come as partial sums."""
    kind, axes = ARGUMENTS[name]
    return _signatures(range(len(axes)), kind not in ("bool", "index"), mesh_axes)


def _signatures(axes, partial, mesh_axes):
    entries = [*map(flow.sbp.split, axes), *([PARTIAL] if partial else []), WHOLE]
    ways = itertools.product(entries, repeat=mesh_axes)
    return [list(way) for way in ways if len(set(way)) == len(way) or way[0] in (WHOLE, PARTIAL)]


def draw(name, sizes, rng):
    kind, axes = ARGUMENTS[name]
    shape = [dict(zip("abc3", [*sizes, 3], strict=True))[axis] for axis in axes]
    if kind == "bool":
        return rng.permutation(np.arange(np.prod(shape)) % 2 == 0).reshape(shape)
    if kind == "index":
        return rng.permutation(np.arange(np.prod(shape)) % 3).reshape(shape)
    return (rng.normal(size=shape) if kind == "normal" else rng.uniform(0.1, 0.9, shape)).astype(np.float32)


def spread(leaf, sbp, rng):
    """`leaf` with that SBP. Every rank's term of a partial sum is far from zero."""
    x = leaf.to_global(sbp=sbp)
    if PARTIAL not in sbp or MESH.size == 1:
        return x.clone()
    noise = flow.zeros_like(leaf).to_global(sbp=sbp)
    side = np.argwhere(flow.env.get_rank() == MESH)[0][sbp.index(PARTIAL)]
    noise.to_local().add_(float(rng.choice([0.5, 1.0])) * (1 - 2 * side))
    return x + noise


def results(function, values, place, spread_out):
    """The outputs and the inputs' gradients, as arrays. `spread_out` gives an input or a loss's weights their SBP."""

    def outputs_of(leaves):
        outputs = function(*map(spread_out, leaves, range(len(leaves))))
        return [outputs] if isinstance(outputs, flow.Tensor) else list(outputs)

    leaves = [flow.tensor(value, **place) for value in values]
    # OneFlow has other kernels for some ops when no gradient is needed.
    found = {f"output {i} without autograd": x.numpy().copy() for i, x in enumerate(outputs_of(leaves))}
    outputs = outputs_of([leaf.requires_grad_(leaf.is_floating_point()) for leaf in leaves])
    found |= {f"output {i}": output.numpy().copy() for i, output in enumerate(outputs)}
    rng, losses = np.random.default_rng(0), []
    for output in (output for output in outputs if output.requires_grad):
        weights = flow.tensor(rng.normal(size=tuple(output.shape)), dtype=output.dtype, **place)
        losses.append((output * spread_out(weights, None)).sum().float())
    if losses:
        sum(losses[1:], losses[0]).backward()
    return found | {f"gradient {i}": x.grad.numpy() for i, x in enumerate(leaves) if x.grad is not None}


def fault_in(op, sizes, seed, note):
    rng, names = np.random.default_rng([seed, *sizes]), arguments_of(op)
    values = [draw(name, sizes, rng) for name in names]
    ways = [signatures(name, MESH.ndim) for name in names]
    sbps = [way[rng.integers(len(way)) if i else seed % len(way)] for i, way in enumerate(ways)]
    note(str(sbps).replace("oneflow.sbp.", ""))
    place = dict(placement=flow.placement("cpu", MESH.tolist()), sbp=[WHOLE] * MESH.ndim)
    expected = results(REFERENCES.get(op, OPS[op]), values, {}, lambda leaf, i: leaf.clone())

    def spread_out(leaf, i):
        any_way = _signatures([axis for axis, size in enumerate(leaf.shape) if size > 1], True, MESH.ndim)
        return spread(leaf, any_way[rng.integers(len(any_way))] if i is None else sbps[i], rng)

    found = results(OPS[op], values, place, spread_out)
    for key, value in expected.items():
        if key not in found or found[key].shape != value.shape or found[key].dtype != value.dtype:
            return f"{key} is absent, or of another shape or type"
        if not np.allclose(found[key], value, rtol=1e-3, atol=1e-4):
            return f"{key} differs"
    return None


def main(path, jobs):
    with Path(f"{path}.{flow.env.get_rank()}").open("a", buffering=1) as file:
        for job in jobs:
            file.write(f"\n{json.dumps(job)}\t")
            try:
                fault = fault_in(*job, lambda sbps: print(sbps, end="\t", file=file, flush=True))
            except Exception as error:
                fault = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
            print(fault or "same", end="", file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))
