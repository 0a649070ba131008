"""libai env"""

import argparse
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import libai

_PACKAGES = (
    "oneflow",
    "numpy",
    "protobuf",
    "omegaconf",
    "safetensors",
    "fsspec",
    "scipy-openblas32",
    "mkl",
    "huggingface_hub",
    "tokenizers",
)
_FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16")
# By name, so that no credentials end up in a bug report.
_VARIABLES = re.compile(
    r"(LIBAI|OMP|GOMP|OPENBLAS|MKL|ONEFLOW|MALLOC)_\w+|CUDA_VISIBLE_DEVICES|CXX|LD_PRELOAD"
)


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="libai env",
        description="Print what a bug report needs: versions, device, kernels, BLAS and threads.",
        epilog="example: libai env",
    ).parse_args(argv)
    for name, value in _facts():
        print(f"{name + ':':<18}{value}", flush=True)  # line by line, in case importing OneFlow crashes
    return 0


def _facts() -> Iterator[tuple[str, object]]:
    from libai.native.cgroup import usable_cpus
    from libai.utils import machine
    from libai.utils.memory import available_memory, format_size

    yield from machine.package_versions(*_PACKAGES).items()
    if git := machine.checkout_state():
        yield "commit", git["commit"] + " with uncommitted changes" * git["dirty"]
    yield "installed in", Path(libai.__file__).parent
    yield "interpreter", sys.executable
    yield "system", platform.platform()
    features = [name for name in _FEATURES if name in machine.cpu_info("flags").split()]
    yield "processor", f"{machine.cpu_info('model name')} ({' '.join(features) or 'no AVX2'})"
    yield "usable cores", f"{usable_cpus()} of {os.cpu_count()}"
    yield "free memory", format_size(available_memory())
    variables = [
        f"{name}={value}" for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)
    ]
    yield "variables", " ".join(variables) or "none"

    from libai.runtime import flow, kernel_status, plugin

    gpus = range(flow.cuda.device_count() if flow.cuda.is_available() else 0)
    yield "device", f"cuda ({', '.join(flow.cuda.get_device_name(gpu) for gpu in gpus)})" if gpus else "cpu"
    yield "kernels", kernel_status()
    if plugin is not None:
        yield "kernel library", plugin._name
