"""Imports OneFlow, prepared for speed. The rest of LiBai takes `flow` and `nn` from here."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator

from libai.native.plugin import install

__all__ = ["flow", "kernel_status", "nn"]

_DEFAULTS = {
    # With a worker thread, the scheduler spins on a core of its own while each op runs.
    "ONEFLOW_VM_COMPUTE_ON_WORKER_THREAD": "0",
    # oneDNN runs broadcast arithmetic through a scalar reference loop.
    "ONEFLOW_ENABLE_ONEDNN_OPTS": "0",
    # Each op remembers its shapes by its attributes, and the optimizer has a new rate at every update.
    "ONEFLOW_EAGER_TENSOR_INFER_CACHE_SIZE": "1024",
    # Fatal messages only. The others are about absent GPUs, even those called errors, and graph passes.
    "GLOG_minloglevel": "3",
}


@contextlib.contextmanager
def _without_import_noise() -> Iterator[None]:
    """Drop the line about libibverbs, which has no switch.

    The filter is another process, so that the last words of an abort still get through.
    """
    grep = shutil.which("grep")
    if grep is None or sys.stderr is None:
        yield
        return
    sys.stderr.flush()
    stderr = os.dup(2)
    command = [grep, "--line-buffered", "-av", "libibverbs"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stderr, start_new_session=True)
    assert child.stdin is not None
    os.dup2(child.stdin.fileno(), 2)
    child.stdin.close()
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        child.wait()


for _name, _value in _DEFAULTS.items():
    os.environ.setdefault(_name, _value)

with _without_import_noise():
    _several_ranks = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if _several_ranks and os.environ.get("LIBAI_LOOPBACK") == "1" and "oneflow" not in sys.modules:
        from libai.native.loopback import listen_on_loopback

        listen_on_loopback()
    import oneflow as flow
    from oneflow import nn

_installed = install()
plugin = _installed.library  # for libai.kernels; None when it has to use stock ops


def _only_with_a_gpu(seed_gpu: Callable[[int], None]) -> Callable[[int], None]:
    return lambda seed: seed_gpu(seed) if flow.cuda.is_available() else None


# Training scripts call these whatever the device. Without a GPU, OneFlow's own abort the process.
flow.cuda.manual_seed = _only_with_a_gpu(flow.cuda.manual_seed)
flow.cuda.manual_seed_all = _only_with_a_gpu(flow.cuda.manual_seed_all)


def kernel_status() -> str:
    """One line for the log: which kernels and BLAS run, on how many threads."""
    return _installed.status
