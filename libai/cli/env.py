"""libai env [--check]"""

import argparse
import os
import platform
import re
import sys
from collections.abc import Iterator
from functools import partial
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
    "onednn-cpu-gomp",
    "huggingface_hub",
    "tokenizers",
)
_FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16")
# By name, so that no credentials end up in a bug report.
_VARIABLES = re.compile(
    r"(LIBAI|OMP|GOMP|OPENBLAS|ONEDNN|DNNL|ONEFLOW|MALLOC|NCCL)_\w+|CUDA_VISIBLE_DEVICES|NVIDIA_TF32_OVERRIDE|CXX|LD_PRELOAD"
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="libai env",
        description="Print what a bug report needs: versions, device, kernels, BLAS and threads.",
        epilog="example: libai env",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="also compare each kernel, and short runs in each mode, with the CPU's results",
    )
    options = parser.parse_args(argv)
    for name, value in _facts():
        print(f"{name + ':':<18}{value}", flush=True)  # line by line, in case importing OneFlow crashes
    return _check() if options.check else 0


def _check() -> int:
    from libai.bench.check.table import as_markdown, run_checks
    from libai.launch import supervise
    from libai.native.gpus import gpus_of_host
    from libai.runtime.gpus import visible_cards

    start = partial(supervise, heals=False)
    print("\nChecking. This can take a few minutes.\n", flush=True)
    rows, crashes = run_checks(1, start)
    if gpus_of_host(visible_cards(), ranks=2).usable:
        more_rows, more_crashes = run_checks(2, start)
        rows, crashes = rows + more_rows, crashes + more_crashes
    passed = sum(row.passed for row in rows)
    print(as_markdown(rows), *crashes, f"{passed} of {len(rows)} checks passed.", sep="\n\n")
    return int(passed < len(rows) or bool(crashes))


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

    from libai.runtime import gpus, kernel_status, plugin

    found = gpus.of_this_host()
    yield "device", "cuda" if found.usable else f"cpu, because {found.obstacle}" if found.cards else "cpu"
    yield "kernels", kernel_status()
    if plugin is not None:
        yield "kernel library", plugin._name
    for number, card in enumerate(gpus.visible_cards()):
        state = f"{format_size(gpus.memory_used(number))} in use" if card.is_supported else "not supported"
        yield f"GPU {number}", f"{card}, {state}"
