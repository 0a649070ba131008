"""Puts the compiled kernels, or else a modern BLAS, into a process that has imported OneFlow."""

import contextlib
import ctypes
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from libai.native.build import ensure_built
from libai.native.cgroup import usable_cpus
from libai.native.got import rebind
from libai.native.wheel import EXTENSION, LIBONEFLOW

_HARDWARE_CONCURRENCY = b"_ZNSt6thread20hardware_concurrencyEv"
_ASSIGN_GRAPH_MEMORY = b"_ZN7oneflow8PlanUtil36SetUniqueMemBlockId4UnreusedMemRegstEPNS_4PlanE"
_FINISH_GRAPH_MEMORY = b"_ZN7oneflow8PlanUtil15GenRegisterHintEPNS_4PlanE"
_MAKE_ALLOCATOR = (
    b"_ZN7oneflow2vm12BinAllocatorINS0_14ThreadSafeLockEE"
    b"C1EmOSt10unique_ptrINS0_9AllocatorESt14default_deleteIS5_EE"
)
_ADD_GRAPH_RUN = b"_ZN7oneflow2vm19LazyJobStreamPolicy14EnqueueNNGraphERKSt10shared_ptrINS_9NNGraphIfEE"
_REMOVE_GRAPH_RUN = b"_ZN7oneflow2vm19LazyJobStreamPolicy14DequeueNNGraphEv"
_IS_PLAIN_DATA = b"_ZN7oneflow13IsPODDataTypeENS_8DataTypeE"
_WAIT_FOR_WORK = b"_ZN7oneflow2vm15CurrentRankSyncEv"
_QUEUE_WORK = (
    b"_ZN7oneflow14VirtualMachine7ReceiveEPNS_9intrusive4ListINS1_14PtrStructFieldINS_2vm11InstructionENS1_8ListHook"
    b"EXadL_ZNS5_22main_instruction_hook_EEEEEEE"
)
_IDENTITY = b"_ZN7oneflow3one10functional8IdentityERKSt10shared_ptrINS0_6TensorEE"
_SPIN = b"_ZNK7oneflow11SpinCounter21WaitUntilCntEqualZeroEv"
_RUN_GRAPH_OP = b"_ZNK7oneflow6Kernel6LaunchEPNS_13KernelContextE"
RUN_EAGER_OP = (
    b"_ZNK7oneflow3one16StatefulOpKernel7ComputeEPNS_5eager11CallContextEPNS_2ep6StreamEPKNS_7user_op8OpKernelE"
    b"PNS8_13OpKernelStateEPKNS8_13OpKernelCacheE"
)


class Installed(NamedTuple):
    library: ctypes.PyDLL | None  # None: the kernels run on stock ops
    status: str


def install() -> Installed:
    """Call once, after `import oneflow`. Whatever cannot be had is left out and named in the status."""
    threads = _thread_count()
    library, reason = _load_plugin()
    if library is None:
        return Installed(None, f"CPU kernels: stock ops ({reason}); BLAS: {_install_openblas(threads)}")
    _register(library, threads)
    blas = f"the plug-in's, for {library.libai_vector_instructions().decode()}"
    return Installed(library, f"CPU kernels: LiBai's plug-in; BLAS: {blas}; threads: {threads}")


def _install_openblas(threads: int) -> str:
    """Without the plug-in, this is the best for matrix products. Returns what is in use."""
    blas = _load_blas()
    if blas is None:
        return "OneFlow's own, since scipy-openblas32 is not installed"
    try:
        rebind(b"cblas_sgemm", _address(blas.scipy_cblas_sgemm))
    except LookupError:  # another build of OneFlow
        return "OneFlow's own"
    blas.scipy_openblas_set_num_threads(threads)
    blas.scipy_openblas_get_config.restype = blas.scipy_openblas_get_corename.restype = ctypes.c_char_p
    version = " ".join(blas.scipy_openblas_get_config().decode().split()[:2])
    return f"{version} for {blas.scipy_openblas_get_corename().decode()}; threads: {threads}"


def _thread_count() -> int:
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) > 0 else usable_cpus()


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type, return-value]


def _load_with(path: Path, variable: str, value: str) -> ctypes.PyDLL:
    """Load a library that reads `variable` as it loads. Child processes do not inherit our default."""
    if variable in os.environ:
        return ctypes.PyDLL(str(path))
    os.environ[variable] = value
    try:
        return ctypes.PyDLL(str(path))
    finally:
        del os.environ[variable]


def _load_blas() -> ctypes.PyDLL | None:
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        return None
    for path in Path(spec.origin).parent.glob("lib/libscipy_openblas*.so"):
        return _load_with(path, "OPENBLAS_NUM_THREADS", "1")  # it would start a thread per core
    return None


def _load_plugin() -> tuple[ctypes.PyDLL | None, str]:
    path, reason = ensure_built()
    if path is None:
        return None, reason
    try:
        # By default an idle OpenMP worker spins for milliseconds, on a core that Python needs.
        library = _load_with(path, "GOMP_SPINCOUNT", "10000")
    except OSError as error:
        return None, f"the plug-in did not load: {error}; delete {path} to compile it again"
    library.libai_op_has_run.restype = ctypes.c_bool
    if library.libai_op_has_run():
        # Eager mode would keep the kernels it has chosen, through pointers that registering invalidates.
        return None, "an op ran before libai was imported; import libai.runtime first"
    return library, ""


def _register(library: ctypes.PyDLL, threads: int) -> None:
    library.libai_register(threads)
    library.libai_vector_instructions.restype = ctypes.c_char_p
    library.libai_run.argtypes = (ctypes.py_object, ctypes.py_object, ctypes.c_int)
    library.libai_set_gradient.argtypes = (*[ctypes.py_object] * 4, *[ctypes.c_int] * 2, ctypes.py_object)
    library.libai_run.restype = library.libai_set_gradient.restype = ctypes.py_object
    library.libai_as_global.argtypes = (*[ctypes.py_object] * 4, ctypes.c_void_p, ctypes.c_int)
    library.libai_as_global.restype = ctypes.py_object
    library.libai_operations.restype, library.libai_take_op_times.restype = ctypes.c_int64, ctypes.c_char_p
    library.libai_address_of.argtypes, library.libai_address_of.restype = (ctypes.py_object,), ctypes.c_void_p
    size, array, number = ctypes.c_int64, ctypes.c_void_p, ctypes.c_float
    library.libai_add_rounded.argtypes = (size, array, number, number, array)
    library.libai_take_rounded.argtypes = (size, array, number, array)
    library.libai_add_rounded.restype, library.libai_take_rounded.restype = ctypes.c_bool, None
    library.libai_offer_gradient.argtypes, library.libai_offer_gradient.restype = (ctypes.py_object,), None
    rebind(b"cblas_sgemm", _address(library.libai_sgemm))
    rebind(b"memcpy", _address(library.libai_copy))
    rebind(b"memset", _address(library.libai_fill))
    rebind(_IDENTITY, _address(library.libai_identity))
    rebind(_IS_PLAIN_DATA, _address(library.libai_is_plain_data))
    rebind(b"aligned_alloc", _address(library.libai_allocate))
    rebind(_ASSIGN_GRAPH_MEMORY, _address(library.libai_share_graph_memory))
    rebind(_FINISH_GRAPH_MEMORY, _address(library.libai_finish_graph_memory))
    rebind(_MAKE_ALLOCATOR, _address(library.libai_make_allocator))
    rebind(b"sched_yield", _address(library.libai_nap))
    rebind(_RUN_GRAPH_OP, _address(library.libai_run_graph_op))
    rebind(_ADD_GRAPH_RUN, _address(library.libai_add_graph_run))
    rebind(_REMOVE_GRAPH_RUN, _address(library.libai_remove_graph_run))
    rebind(_QUEUE_WORK, _address(library.libai_queue_work))
    for caller in LIBONEFLOW, EXTENSION:
        rebind(_WAIT_FOR_WORK, _address(library.libai_wait_for_work), caller)
        rebind(_SPIN, _address(library.libai_wait_for_zero), caller)
    # A graph deals its ops out to one thread per core of the host, whatever the affinity mask, and each
    # would start a team of its own. With one such thread, it runs an op at a time, as eager mode does.
    rebind(_HARDWARE_CONCURRENCY, _address(library.libai_one_core))


@contextlib.contextmanager
def timing_ops(library: ctypes.PyDLL) -> Iterator[None]:
    """Inside, OneFlow runs every kernel through the plug-in's stopwatch."""
    timed = {RUN_EAGER_OP: library.libai_time_eager_op, _RUN_GRAPH_OP: library.libai_time_graph_op}
    before = {symbol: rebind(symbol, _address(function)) for symbol, function in timed.items()}
    try:
        yield
    finally:
        for symbol, address in before.items():
            rebind(symbol, address)
