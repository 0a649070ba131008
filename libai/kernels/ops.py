"""What the kernels' Python faces share."""

from libai.runtime import flow


def on_cuda(x: flow.Tensor) -> bool:
    return (x.placement if x.is_global else x.device).type == "cuda"


def use_plugin(x: flow.Tensor) -> bool:
    return False


def arange(size: int, like: flow.Tensor) -> flow.Tensor:
    """0 .. size - 1 as int64, whole on every device that holds `like`."""
    if like.is_global:
        sbp = [flow.sbp.broadcast] * len(like.sbp)
        return flow.arange(size, dtype=flow.int64, placement=like.placement, sbp=sbp)
    return flow.arange(size, dtype=flow.int64, device=like.device)
