"""Commonly used tensor ops. The name of each argument says what it is given; see `ARGUMENTS`."""

import math

from libai.runtime import flow

F = flow.nn.functional
# The kind of values, and the axes, of which a, b and c have the sizes of the case.
ARGUMENTS = {
    **dict.fromkeys("xyz", ("normal", "abc")),
    **dict.fromkeys("pq", ("probability", "abc")),
    "m": ("normal", "ac"),
    "m2": ("normal", "ac"),
    "w": ("normal", "bc"),
    "square": ("normal", "cc"),
    "v": ("normal", "c"),
    "v2": ("normal", "c"),
    "channels": ("normal", "b"),
    "image": ("normal", "abcc"),
    "filters": ("normal", "ab33"),
    "mask": ("bool", "abc"),
    "rows_mask": ("bool", "a"),
    "index": ("index", "abc"),
    "ids": ("index", "ab"),
    "labels": ("index", "a"),
}


def written(x, index, value):
    x[index] = value
    return x


def after(x, write):
    write(x)
    return x


# ruff: noqa: SIM905
# fmt: off
OPS = {
    # Reductions
    **{f"{name}()": lambda x, name=name: getattr(x, name)()
       for name in "sum mean max min prod norm std var argmax argmin median nansum".split()},
    **{f"{name}({dim})": lambda x, name=name, dim=dim: getattr(x, name)(dim)
       for name in "sum mean max min amax amin prod std var argmax argmin logsumexp "
                   "median cumsum cumprod softmax log_softmax sort argsort".split() for dim in (0, -1)},
    **{f"{name} keepdim": lambda x, name=name: getattr(x, name)(1, keepdim=True)
       for name in "sum mean max argmax logsumexp std var".split()},
    **{f"{name} of two axes": lambda x, name=name: getattr(x, name)((0, 2))
       for name in "sum mean amax std var".split()},
    "biased var": lambda x: flow.var(x, dim=1, unbiased=False),
    "flow.std": lambda x: flow.std(x, 0),
    "any": lambda mask: (mask.any(), mask.any(0), (mask & False).any()),
    "all": lambda mask: (mask.all(), mask.all(1), (mask | True).all()),
    "count": lambda mask: (mask.sum(), mask.long().sum(0), mask.float().mean()),
    "integer reductions": lambda index: (index.sum(), index.max(), index.cumsum(1)),
    # Norms
    **{f"norm({order}, {dim})": lambda x, order=order, dim=dim: x.norm(order, dim)
       for order in (0, 1, 2, 3, math.inf, -math.inf) for dim in (None, 1)},
    "norm keepdim": lambda x: x.norm(dim=-1, keepdim=True),
    "norm of a vector": lambda v: v.norm(),
    "flow.norm": lambda m: (flow.norm(m), flow.norm(m, "fro"), flow.norm(m, 2)),
    "linalg.norm": lambda m: flow.linalg.norm(m),
    "linalg.norm of rows": lambda m: flow.linalg.norm(m, dim=1),
    "vector_norm": lambda x: flow.linalg.vector_norm(x),
    "vector_norm of all axes": lambda m: flow.linalg.vector_norm(m, 2, (0, 1)),
    **{f"matrix_norm({order})": lambda m, order=order: flow.linalg.matrix_norm(m, order)
       for order in ("fro", 1, math.inf)},
    "normalize": lambda x: F.normalize(x, dim=-1),
    "normalize(0)": lambda x: F.normalize(x, dim=0),
    "normalize p=1": lambda x: F.normalize(x, p=1, dim=1),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y, dim=-1),
    "pairwise_distance": lambda m, m2: F.pairwise_distance(m, m2),
    "layer_norm": lambda x, v, v2: F.layer_norm(x, x.shape[-1:], v, v2),
    "layer_norm without weights": lambda x: F.layer_norm(x, x.shape[-2:]),
    "GroupNorm": lambda x: flow.nn.GroupNorm(1, x.shape[1], affine=False)(x),
    "norms of vectors": lambda v, v2: (
        F.normalize(v, dim=0), F.cosine_similarity(v, v2, dim=0), F.pairwise_distance(v, v2)),
    "norms of one row": lambda v: (v[None].norm(dim=1), F.normalize(v[None], dim=1), v.norm(dim=0, keepdim=True)),
    # Element-wise
    **{name: lambda x, name=name: getattr(flow, name)(x)
       for name in "abs exp tanh sigmoid relu gelu silu square sign floor round erf sin neg isnan isinf".split()},
    **{name: lambda p, name=name: getattr(flow, name)(p) for name in "log sqrt rsqrt reciprocal log1p".split()},
    **{name: lambda x, name=name: getattr(F, name)(x)
       for name in "softplus mish logsigmoid hardswish".split()},
    "leaky_relu": lambda x: (F.leaky_relu(x, 0.1), F.elu(x, 1.0), F.hardtanh(x, -1.0, 1.0)),
    "glu": lambda x: F.glu(flow.cat([x, x * 2], -1), -1),
    "scalar arithmetic": lambda p: (p + 1, 1 - p, p * 2, p / 3, 2 / p, p**2, 2**p),
    "floor division": lambda index: (index // 2, index % 2, index / 2),
    "add": lambda x, y: (x + y, x - y, flow.add(x, y, alpha=2)),
    "mul": lambda x, y: x * y,
    "div": lambda x, p: x / p,
    "pow": lambda p, x: p**x,
    "broadcast": lambda x, v: (x + v, x - v, x * v, v / (x * x + 1)),
    "broadcast a reduction": lambda x: (x - x.mean(), x / x.abs().sum(), x * x.sum(1, keepdim=True), x + x.sum()),
    "maximum": lambda x, y: (flow.maximum(x, y), flow.minimum(x, y)),
    "broadcast maximum": lambda x, v: flow.maximum(x, v),
    "comparisons": lambda x, y: (x > y, x <= 0, x == x, x != y),
    "clamp": lambda x: (x.clamp(-0.5, 0.5), x.clamp(min=0)),
    "where": lambda x, y, mask: flow.where(mask, x, y),
    "where with a number": lambda x, mask: flow.where(mask, x, 1.0),
    "broadcast where": lambda x, v, mask: flow.where(mask, x, v),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 3.0),
    "addcmul": lambda x, y, z: flow.addcmul(x, y, z, value=0.5),
    "addcdiv": lambda x, y, p: flow.addcdiv(x, y, p, value=0.5),
    "lerp": lambda x, y: x.lerp(y, 0.3),
    "casts": lambda x: ((x * 3).long(), x.double(), (x * 3).to(flow.int32), x.relu().bool()),
    "like": lambda x: (flow.zeros_like(x), flow.ones_like(x), flow.full_like(x, 2.0)),
    "new": lambda x: (x.new_ones(*x.shape), x.new_zeros(*x.shape), x.new_full(tuple(x.shape), 2.0)),
    "new of another shape": lambda x: (x.new_ones(3), x.new_zeros(()), x.new_full((2,), 2.0), x.new_tensor([1.0, 2.0])),
    "equal": lambda x, y: flow.tensor(
        [flow.equal(x, x * 1), flow.equal(x, y), flow.allclose(x, x), flow.allclose(x, y)]),
    "item": lambda x: flow.tensor([x.sum().item(), float(x.max()), x[1, 1, 1].item()]),
    "tolist": lambda x: flow.tensor(x.tolist()),
    # Products
    "matmul": lambda m, w: m @ w.T,
    "batched matmul": lambda x, y: x @ y.transpose(1, 2),
    "broadcast matmul": lambda x, square: x @ square,
    "matmul from the left": lambda m, x: m @ x.transpose(1, 2),
    "linear": lambda x, w, channels: F.linear(x, w, channels),
    "bmm": lambda x, y: flow.bmm(x.transpose(1, 2), y),
    "addmm": lambda m2, m, square: flow.addmm(m2, m, square),
    "mv": lambda m, v: m @ v,
    "vector times matrix": lambda v, square: v @ square,
    "dot": lambda v, v2: flow.dot(v, v2),
    "outer": lambda v, channels: flow.outer(v, channels),
    "einsum": lambda x, y: flow.einsum("abc,adc->abd", x, y),
    "einsum to a vector": lambda x, w: flow.einsum("abc,bc->a", x, w),
    "einsum of a diagonal": lambda square: flow.einsum("ii->i", square),
    "tensordot": lambda x, w: flow.tensordot(x, w, dims=2),
    "inverse": lambda square: flow.linalg.inv(square * 0.1 + 3 * flow.diag(flow.ones_like(square[0]))),
    # Losses
    **{f"cross_entropy {how}": lambda m, labels, how=how: F.cross_entropy(m, labels, reduction=how)
       for how in ("mean", "sum", "none")},
    "cross_entropy ignoring": lambda m, labels: F.cross_entropy(m, labels, ignore_index=1),
    "cross_entropy weighted": lambda m, labels, v: F.cross_entropy(m, labels, weight=v.detach().abs()),
    "cross_entropy smoothed": lambda m, labels: F.cross_entropy(m, labels, label_smoothing=0.1),
    "cross_entropy of probabilities": lambda m, m2: F.cross_entropy(m, m2.detach().softmax(1)),
    "cross_entropy of sequences": lambda x, ids: F.cross_entropy(x.transpose(1, 2), ids),
    "nll_loss": lambda m, labels: flow.nn.NLLLoss()(m, labels),
    **{f"{name} {how}": lambda x, y, name=name, how=how: getattr(flow.nn, name)(reduction=how)(x, y)
       for name in ("MSELoss", "L1Loss", "SmoothL1Loss") for how in ("mean", "none")},
    **{f"{name} {how}": lambda p, q, name=name, how=how: getattr(flow.nn, name)(reduction=how)(p, q.detach())
       for name in ("BCELoss", "BCEWithLogitsLoss", "KLDivLoss") for how in ("mean", "sum")},
    "kl_div batchmean": lambda x, p: flow.nn.KLDivLoss(reduction="batchmean")(x, p.detach()),
    "functional bce": lambda x, p: F.binary_cross_entropy_with_logits(x, p.detach()),
    "bce with pos_weight": lambda x, p, v: F.binary_cross_entropy_with_logits(
        x, p.detach(), pos_weight=v.detach().abs()),
    "margin_ranking_loss": lambda v, v2: flow.nn.MarginRankingLoss(0.5)(v, v2, flow.ones_like(v)),
    "triplet_margin_loss": lambda m, m2: flow.nn.TripletMarginLoss()(m, m2, m2 * 0.5),
    # Order
    **{f"topk({dim})": lambda x, dim=dim: x.topk(2, dim) for dim in (0, -1)},
    "smallest": lambda x: flow.topk(x, 2, dim=1, largest=False),
    "sort descending": lambda x: flow.sort(x, 1, descending=True),
    "searchsorted": lambda v, m: flow.searchsorted(v.detach().sort()[0], m.detach()),
    "bincount": lambda labels: flow.bincount(labels, minlength=4),
    "one_hot": lambda ids: F.one_hot(ids, 4),
    "nonzero": lambda mask: flow.nonzero(mask),
    "masked_select": lambda x, mask: flow.masked_select(x, mask),
    # Indexing
    "x[1]": lambda x: (x[1], x[-1], x[:, 1], x[..., -1], x[1, 1, 1]),
    "x[1:]": lambda x: (x[1:], x[:, :-1], x[..., 1:3]),
    "x[::2]": lambda x: (x[::2], x[:, 1::2], x[..., ::3]),
    "x[None]": lambda x: (x[None], x[:, None, 1:], x[..., None]),
    "x[list]": lambda x: (x[[2, 0, 2]], x[:, [1, 0]]),
    "x[labels]": lambda x, labels: (x[labels], x[..., labels]),
    "x[labels, labels]": lambda m, labels: m[labels, labels],
    "x[:, labels]": lambda x, labels: (x[:, labels], x[1:, labels, ::2], x[:, labels, labels]),
    "x[mask]": lambda x, mask: x[mask],
    "x[rows_mask]": lambda x, rows_mask: x[rows_mask],
    **{f"gather({dim})": lambda x, index, dim=dim: x.gather(dim, index) for dim in (0, 2)},
    "gather one": lambda x, ids: x.gather(2, ids.unsqueeze(2)),
    "gather fewer rows": lambda x, index: x.gather(2, index[:2]),
    **{f"index_select({dim})": lambda x, labels, dim=dim: x.index_select(dim, labels) for dim in (0, 2)},
    "embedding": lambda w, ids: F.embedding(ids, w),
    "embedding with padding": lambda w, ids: F.embedding(ids, w, padding_idx=1),
    "scatter": lambda x, ids, y: x.scatter(2, ids.unsqueeze(2), y[..., :1]),
    "scatter a number": lambda x, index: x.scatter(1, index, 2.0),
    "scatter fewer rows": lambda x, index, y: flow.scatter_add(x.detach(), 2, index[:2], y.detach()),
    **{f"scatter_add({dim})": lambda x, index, y, dim=dim: x.scatter_add(dim, index, y) for dim in (0, 2)},
    "index_add": lambda x, labels, y: x.detach().index_add(0, labels, y.detach()),
    # Shapes
    "reshape": lambda x: (x.reshape(-1), x.reshape(-1, x.shape[2]), x.reshape(x.shape[0], -1)),
    "reshape across axes": lambda x: (x.reshape(x.shape[2], -1), x.view(x.shape[1], x.shape[0], -1)),
    "reshape to more axes": lambda x: x.reshape(x.shape[0], 1, x.shape[1], -1, 1),
    "reshape_as": lambda x, y: x.flatten().reshape_as(y),
    "flatten": lambda x: (x.flatten(), x.flatten(1), x.flatten(0, 1)),
    "transpose": lambda x: (x.transpose(0, 2), x.permute(1, 2, 0), flow.movedim(x, 0, 1)),
    "squeeze": lambda x: (x.unsqueeze(1).squeeze(1), x[:1].squeeze(), x.unsqueeze(0)),
    "expand": lambda m: (m.unsqueeze(1).expand(-1, 3, -1), m.expand(2, -1, -1), m[:1].expand(4, -1)),
    "repeat": lambda m: (m.repeat(2, 1), m.repeat(2, 1, 3), m.tile(2)),
    "repeat_interleave": lambda x: (x.repeat_interleave(2, 0), x.repeat_interleave(2, dim=2)),
    **{f"cat({dim})": lambda x, y, dim=dim: flow.cat([x, y], dim) for dim in (0, -1)},
    **{f"stack({dim})": lambda x, y, dim=dim: flow.stack([x, y], dim) for dim in (0, -1)},
    "chunk": lambda x: (*x.chunk(2, 0), *x.chunk(2, -1)),
    "split": lambda x: (*x.split(2, 1), *x.split([1, x.shape[2] - 1], 2)),
    "unbind": lambda x: x.unbind(1),
    "narrow": lambda x: (x.narrow(0, 1, 2), flow.select(x, 2, 1)),
    **{f"flip({dim})": lambda x, dim=dim: flow.flip(x, [dim]) for dim in (0, -1)},
    **{f"roll({dim})": lambda x, dim=dim: flow.roll(x, 1, dim) for dim in (None, 0, -1)},
    "roll two axes": lambda x: x.roll((1, -2), (1, 2)),
    "pad": lambda x: (F.pad(x, (1, 2)), F.pad(x, (0, 0, 1, 0, 0, 1), value=2.0)),
    "pad by cutting": lambda x: F.pad(x, (1, -1)),
    **{f"pad {mode}": lambda image, mode=mode: F.pad(image, (1, 2, 1, 0), mode=mode)
       for mode in ("reflect", "replicate")},
    "tril": lambda x: (x.tril(), flow.tril(x, -1)),
    "triu": lambda x: x.triu(1),
    "diag": lambda square, v: (square.diag(), v.diag()),
    "diagonal": lambda x: x.diagonal(0, 1, 2),
    "diagonal of the first axes": lambda x: x.diagonal(1, 0, 1),
    "trace": lambda square: square.trace(),
    "unfold": lambda x: x.unfold(2, 2, 1),
    "meshgrid": lambda v, channels: flow.meshgrid(v, channels),
    # Images
    "conv2d": lambda image, filters, labels: F.conv2d(image, filters, labels.float(), padding=1),
    "conv1d": lambda x, y: F.conv1d(x, y[..., :2]),
    "depthwise conv1d": lambda x, w: F.conv1d(x, w[:, None, :2], groups=len(w)),
    "max_pool2d": lambda image: F.max_pool2d(image, 2),
    "avg_pool2d": lambda image: F.avg_pool2d(image, 2),
    "avg_pool1d": lambda x: F.avg_pool1d(x, 2),
    "adaptive_avg_pool2d": lambda image: F.adaptive_avg_pool2d(image, 1),
    **{f"interpolate {mode}": lambda image, mode=mode: F.interpolate(image, scale_factor=2, mode=mode)
       for mode in ("nearest", "bilinear")},
    "F.unfold": lambda image: F.unfold(image, 2),
    "fold": lambda x: flow.nn.Fold((x.shape[2] + 1, 2), 2)(x.detach().repeat(1, 4, 1)),
    # In place
    "add_": lambda x, y: after(x, lambda x: x.add_(y, alpha=2)),
    "add_ a number": lambda x: after(x, lambda x: x.add_(1)),
    "add_ a vector": lambda x, v: after(x, lambda x: x.add_(v)),
    "sub_": lambda x, y: after(x, lambda x: x.sub_(y)),
    "mul_": lambda x, y: after(x.detach(), lambda x: x.mul_(y.detach())),
    "mul_ by a number": lambda x: after(x, lambda x: x.mul_(2)),
    "mul_ by a sum": lambda x, y: after(x.detach(), lambda x: x.mul_(y.detach().sum())),
    "mul_ with autograd": lambda x, y: after(x, lambda x: x.mul_(y.detach().sum(0))),
    "div_": lambda x, p: after(x.detach(), lambda x: x.div_(p.detach())),
    "addcmul_": lambda x, y, z: after(x.detach(), lambda x: x.addcmul_(y.detach(), z.detach(), value=2)),
    "addcdiv_": lambda x, y, p: after(x.detach(), lambda x: x.addcdiv_(y.detach(), p.detach())),
    "lerp_": lambda x, y: after(x, lambda x: x.lerp_(y, 0.25)),
    "sqrt_": lambda p: after(p, lambda p: p.sqrt_()),
    "clamp_": lambda x: after(x.detach(), lambda x: x.clamp_(-0.5, 0.5)),
    "relu_": lambda x: after(x, lambda x: x.relu_()),
    "fill_": lambda x: after(x.detach(), lambda x: x.fill_(2.0)),
    "zero_": lambda x: after(x.detach(), lambda x: x.zero_()),
    "copy_": lambda x, y: after(x.detach(), lambda x: x.copy_(y.detach())),
    "masked_fill_": lambda x, mask: after(x, lambda x: x.masked_fill_(mask, 2.0)),
    "scatter_": lambda x, index: after(x.detach(), lambda x: x.scatter_(2, index, 2.0)),
    "scatter_add_": lambda x, index, y: after(x.detach(), lambda x: x.scatter_add_(0, index, y.detach())),
    "index_add_": lambda x, labels, y: after(x.detach(), lambda x: x.index_add_(0, labels, y.detach())),
    "x[1] = 2": lambda x: written(written(x, 1, 2.0), (..., slice(1, None, 2)), 3.0),
    "x[:, 1:] = y": lambda x, y: written(x, (slice(None), slice(1, None)), y[:, 1:]),
    "x[1] = w": lambda x, w: written(x, 1, w),
    "x[...] = v": lambda x, v: written(x, ..., v),
    "x[mask] = 2": lambda x, mask: written(x, mask, 2.0),
    "x[list] = y": lambda x, y: written(x, [2, 0], y[:2]),
    "x[order] = y": lambda x, v, y: written(x, (..., v.detach().argsort().long()), y),
    "x[labels] = 2": lambda x, labels: written(x, labels, 2.0),
    "x[:, 0] += 1": lambda x: written(x, (slice(None), 0), x[:, 0].add_(1)),
    # Through views
    "slice.mul_": lambda x: after(x, lambda x: x[:, :2].mul_(0)),
    "slice of a slice": lambda x, v: after(x, lambda x: x[1:][0, ::2].add_(v)),
    "view.zero_": lambda x: after(x.detach(), lambda x: x.view(-1)[3:11].zero_()),
    "transpose.add_": lambda x, y: after(x, lambda x: x.transpose(0, 2).add_(y.permute(2, 1, 0))),
    "T.fill_": lambda m: after(m.detach(), lambda m: m.T[1].fill_(2.0)),
    "chunk.mul_": lambda x: after(x, lambda x: x.chunk(2, -1)[1].mul_(3)),
    "narrow.copy_": lambda x, y: after(x.detach(), lambda x: x.narrow(1, 1, 2).copy_(y.detach()[:, :2])),
    "x[1][2] = 3": lambda x: after(x, lambda x: written(x[1], 2, 3.0)),
    "diagonal.add_": lambda square: after(square.detach(), lambda m: m.diagonal().add_(1)),
    "slice.data": lambda x: after(x.detach(), lambda x: x[1].data.zero_()),
    "init of a slice": lambda x: after(x.detach(), lambda x: flow.nn.init.ones_(x[:, 1])),
    "row.reshape": lambda x: after(x, lambda x: x[1].reshape(-1).mul_(2)),
    "copies stay copies": lambda x: after(x, lambda x: (
        x[[0, 1]].mul_(2), x.transpose(0, 1).contiguous().mul_(3), x.transpose(0, 1).reshape(-1).mul_(5))),
}

# OneFlow's local views lose the gradient of an in-place op, so these are compared with assignments instead.
ALL = slice(None)
REFERENCES = {
    "diagonal": lambda x: x.permute(1, 2, 0).contiguous().diagonal(),  # here too, the local gradient is wrong
    "slice.mul_": lambda x: written(x.clone(), (ALL, slice(2)), x[:, :2] * 0),
    "slice of a slice": lambda x, v: written(x.clone(), (1, slice(None, None, 2)), x[1, ::2] + v),
    "transpose.add_": lambda x, y: x + y,
    "x[order] = y": lambda x, v, y: x * 0 + y.index_select(2, v.detach().argsort().argsort()),
    "T.fill_": lambda m: written(m.detach(), (ALL, 1), 2.0),
    "chunk.mul_": lambda x: flow.cat([x.chunk(2, -1)[0], x.chunk(2, -1)[1] * 3], -1),
    "x[1][2] = 3": lambda x: written(x, (1, 2), 3.0),
    "row.reshape": lambda x: written(x.clone(), 1, x[1] * 2),
    "copies stay copies": lambda x: x,
}
# fmt: on
